// The extension as Python sees it, and the choice among instruction sets.
#include <Python.h>

#include "arguments.h"
#include "target.h"
#include "tensors.h"
#include "threads.h"

typedef struct {
    const char *name;
    const Kernels *kernels;
} InstructionSet;

// Those that this CPU has, fastest first.
static InstructionSet available[3];
static int available_count;

static void find_instruction_sets(void) {
    available_count = 0;
#if defined(__x86_64__)
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef BUILDS_AVX512_BF16
    if (has_avx512 && __builtin_cpu_supports("avx512bf16"))
        available[available_count++] = (InstructionSet){"avx512_bf16", &avx512_bf16_kernels};
#endif
    if (has_avx512)
        available[available_count++] = (InstructionSet){"avx512", &avx512_kernels};
    if (has_avx2)
        available[available_count++] = (InstructionSet){"avx2", &avx2_kernels};
#elif defined(__aarch64__)
    available[available_count++] = (InstructionSet){"neon", &neon_kernels};
#endif
}

static const Kernels *kernels_named(const char *name) {
    for (int i = 0; i < available_count; i++)
        if (strcmp(available[i].name, name) == 0)
            return available[i].kernels;
    refuse("This CPU has no instruction set named %s. Choose one that `connect` returned.", name);
    return NULL;
}

static bool attend(const Kernels *kernels, PyObject *owners, PyObject *arguments) {
    Attention problem;
    return read_attention(owners, arguments, &problem) && kernels->attend(&problem);
}

static bool sample(const Kernels *kernels, PyObject *owners, PyObject *arguments) {
    Sampling problem;
    return read_sampling(owners, arguments, &problem) && kernels->sample(&problem);
}

static bool score_probes(const Kernels *kernels, PyObject *owners, PyObject *arguments) {
    Probing problem;
    return read_probing(owners, arguments, &problem) && kernels->score_probes(&problem);
}

static bool normalise(const Kernels *kernels, PyObject *owners, PyObject *arguments) {
    Normalising problem;
    return read_normalising(owners, arguments, &problem) && kernels->normalise(&problem);
}

static bool rank(const Kernels *kernels, PyObject *owners, PyObject *arguments) {
    Ranking problem;
    return read_ranking(owners, arguments, &problem) && kernels->rank(&problem);
}

static bool cut(const Kernels *kernels, PyObject *owners, PyObject *arguments) {
    (void)kernels; // The cut uses no vectors.
    Cut problem;
    return read_cut(owners, arguments, &problem) && cut_lists(&problem);
}

static bool score_rough_keys(const Kernels *kernels, PyObject *owners, PyObject *arguments) {
    RoughScoring problem;
    return read_rough_scoring(owners, arguments, &problem) && kernels->score_rough_keys(&problem);
}

typedef bool (*Launch)(const Kernels *kernels, PyObject *owners, PyObject *arguments);

static const struct {
    const char *name;
    Launch launch;
} LAUNCHES[] = {
    {"attend", attend}, {"sample", sample}, {"score_probes", score_probes},         {"normalise", normalise},
    {"rank", rank},     {"cut", cut},       {"score_rough_keys", score_rough_keys},
};

static Launch launch_named(const char *name) {
    for (size_t i = 0; i < sizeof LAUNCHES / sizeof *LAUNCHES; i++)
        if (strcmp(LAUNCHES[i].name, name) == 0)
            return LAUNCHES[i].launch;
    refuse("There is no vector kernel named %s.", name);
    return NULL;
}

static PyObject *run(PyObject *module, PyObject *given) {
    (void)module;
    const char *instruction_set, *kernel;
    PyObject *arguments;
    if (!PyArg_ParseTuple(given, "ssO!", &instruction_set, &kernel, &PyTuple_Type, &arguments))
        return NULL;
    if (parallel_for == NULL)
        return PyErr_Format(PyExc_RuntimeError, "The extension does not know PyTorch yet. Call `connect` first.");
    const Kernels *kernels = kernels_named(instruction_set);
    Launch launch = kernels == NULL ? NULL : launch_named(kernel);
    PyObject *owners = launch == NULL ? NULL : PyList_New(0);
    if (owners == NULL)
        return NULL;
    bool succeeded = launch(kernels, owners, arguments);
    Py_DECREF(owners);
    return succeeded ? Py_NewRef(Py_None) : NULL;
}

static PyObject *connect_to_pytorch(PyObject *module, PyObject *given) {
    (void)module;
    PyObject *exporter, *error_type;
    unsigned long long parallel_for_address;
    if (!PyArg_ParseTuple(given, "OKO", &exporter, &parallel_for_address, &error_type))
        return NULL;
    to_dlpack = Py_NewRef(exporter);
    input_error = Py_NewRef(error_type);
    parallel_for = (ParallelFor)(uintptr_t)parallel_for_address;
    find_instruction_sets();
    PyObject *names = PyTuple_New(available_count);
    for (int i = 0; names != NULL && i < available_count; i++) {
        PyObject *name = PyUnicode_FromString(available[i].name);
        if (name == NULL || PyTuple_SetItem(names, i, name) != 0)
            Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"connect", connect_to_pytorch, METH_VARARGS,
     "connect(to_dlpack, address of torch_parallel_for, InputError): this CPU's instruction sets, fastest first."},
    {"run", run, METH_VARARGS, "run(instruction set, kernel, tuple of arguments): check them, and run the kernel."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_extension", .m_doc = "The vector kernels for CPUs.",
    .m_size = -1,          .m_methods = methods,
};

PyMODINIT_FUNC PyInit__extension(void) { return PyModule_Create(&definition); }
