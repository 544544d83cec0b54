// Tensors arrive by DLPack, so the extension needs none of PyTorch's headers and takes no bare address on trust.
#include "tensors.h"

PyObject *to_dlpack;
PyObject *input_error;

// The front of what a capsule named "dltensor" holds, as the DLPack standard lays it out.
typedef struct {
    char *data;
    int32_t device_type;
    int32_t device_index;
    int32_t dimensions;
    uint8_t type_code;
    uint8_t bits;
    uint16_t lanes;
    const int64_t *shape;
    const int64_t *strides; // In elements.
    uint64_t byte_offset;
} Exported;

enum { DEVICE_CPU = 1 };
enum { CODE_INT = 0, CODE_UINT = 1, CODE_FLOAT = 2, CODE_BFLOAT = 4, CODE_BOOL = 6 };

static const struct {
    uint8_t code;
    uint8_t bits;
    Dtype dtype;
} DTYPES[] = {
    {CODE_FLOAT, 32, FLOAT32}, {CODE_BFLOAT, 16, BFLOAT16}, {CODE_FLOAT, 16, FLOAT16}, {CODE_UINT, 8, UINT8},
    {CODE_INT, 16, INT16},     {CODE_INT, 32, INT32},       {CODE_INT, 64, INT64},     {CODE_BOOL, 8, BOOL},
};

bool refuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    PyErr_FormatV(input_error, format, arguments);
    va_end(arguments);
    return false;
}

// It is 0 for a dtype that no kernel takes.
static Dtype dtype_of(const Exported *exported) {
    for (size_t i = 0; i < sizeof DTYPES / sizeof *DTYPES; i++)
        if (DTYPES[i].code == exported->type_code && DTYPES[i].bits == exported->bits && exported->lanes == 1)
            return DTYPES[i].dtype;
    return 0;
}

static const Exported *export(PyObject *owners, PyObject *object) {
    PyObject *capsule = PyObject_CallFunctionObjArgs(to_dlpack, object, NULL);
    if (capsule == NULL)
        return NULL;
    int failed = PyList_Append(owners, capsule);
    Py_DECREF(capsule);
    return failed ? NULL : PyCapsule_GetPointer(capsule, "dltensor");
}

static const Exported *export_copy(PyObject *owners, PyObject *object) {
    PyObject *copy = PyObject_CallMethod(object, "contiguous", NULL);
    if (copy == NULL)
        return NULL;
    const Exported *exported = export(owners, copy);
    Py_DECREF(copy);
    return exported;
}

static bool is_empty(const Exported *exported) {
    for (int i = 0; i < exported->dimensions; i++)
        if (exported->shape[i] == 0)
            return true;
    return false;
}

static bool has_strided_rows(const Exported *exported) {
    int last = exported->dimensions - 1;
    return exported->shape[last] > 1 && exported->strides[last] != 1 && !is_empty(exported);
}

static bool check_form(const Exported *exported, const Expected *expected) {
    const char *name = expected->name;
    if (exported->device_type != DEVICE_CPU)
        return refuse("%s is not on the CPU, where the queries are. Move it there.", name);
    if (!(dtype_of(exported) & expected->dtypes))
        return refuse("%s has a dtype that does not suit the other tensors. Convert it.", name);
    if (exported->dimensions != expected->dimensions || exported->strides == NULL)
        return refuse("%s has %d dimensions. Pass one of %d.", name, exported->dimensions, expected->dimensions);
    for (int i = 0; i < expected->dimensions; i++) {
        long long size = exported->shape[i];
        long long wanted = expected->shape[i];
        if (wanted != ANY && size != wanted)
            return refuse("Dimension %d of %s has size %lld. It must have %lld.", i, name, size, wanted);
        if (size > END)
            return refuse("Dimension %d of %s has size %lld. It must have at most %d.", i, name, size, END);
    }
    return true;
}

bool read_tensor(PyObject *owners, PyObject *object, Expected expected, Tensor *tensor) {
    const Exported *exported = export(owners, object);
    if (exported == NULL || !check_form(exported, &expected))
        return false;
    if (has_strided_rows(exported) && !expected.is_output) {
        exported = export_copy(owners, object);
        if (exported == NULL || !check_form(exported, &expected))
            return false;
    }
    if (has_strided_rows(exported))
        return refuse("The last dimension of %s is strided. Make it contiguous.", expected.name);

    int64_t itemsize = exported->bits / 8;
    uintptr_t start = (uintptr_t)exported->data + exported->byte_offset;
    if (!is_empty(exported) && (exported->data == NULL || start % (uintptr_t)itemsize != 0))
        return refuse("%s has no memory, or its elements are not aligned. Pass a clone of it.", expected.name);
    *tensor = (Tensor){.data = (char *)start, .dtype = dtype_of(exported)};
    for (int i = 0; i < expected.dimensions; i++) {
        tensor->shape[i] = exported->shape[i];
        tensor->stride[i] = exported->shape[i] == 1 || is_empty(exported) ? 0 : exported->strides[i] * itemsize;
    }
    return true;
}

Expected input(const char *name, int dtypes, int64_t a, int64_t b, int64_t c, int64_t d) {
    return (Expected){name, dtypes, 4, {a, b, c, d}, false};
}

Expected output(const char *name, int dtypes, int dimensions, const int64_t *shape) {
    Expected expected = {.name = name, .dtypes = dtypes, .dimensions = dimensions, .is_output = true};
    memcpy(expected.shape, shape, (size_t)dimensions * sizeof *shape);
    return expected;
}

bool read_queries(PyObject *owners, PyObject *object, int64_t queries, Tensor *q) {
    if (!read_tensor(owners, object, input("q", FLOATS, ANY, ANY, queries, ANY), q))
        return false;
    if (q->shape[1] < 1 || q->shape[3] < 1 || q->shape[3] > MOST_HEAD_DIM)
        return refuse("q needs at least one head, with a head_dim from 1 to %d.", MOST_HEAD_DIM);
    return true;
}

bool check_kv_heads(const Tensor *q, long long kv_heads) {
    if (kv_heads < 1 || q->shape[1] % kv_heads != 0)
        return refuse("There are %lld KV heads. They must divide the %lld heads.", kv_heads, (long long)q->shape[1]);
    return true;
}
