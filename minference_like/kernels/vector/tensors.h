// Reading tensors from Python, and refusing any that a kernel could not safely follow.
#pragma once

#include <Python.h>

#include "problems.h"

enum { FLOATS = FLOAT32 | BFLOAT16 | FLOAT16, ANY = -1 };

enum { MOST_HEAD_DIM = 1 << 16 }; // Far beyond any model. It keeps the sizes of scratch memory from overflowing.

extern PyObject *to_dlpack;   // torch.utils.dlpack.to_dlpack
extern PyObject *input_error; // errors.InputError

// Like every `bool` function of the extension, these return false with a Python exception set if they fail.

// Raise InputError with this message, which takes the formats of PyUnicode_FromFormat.
bool refuse(const char *format, ...);

// What a tensor must be. A size of ANY is not checked.
typedef struct {
    const char *name;
    int dtypes;
    int dimensions;
    int64_t shape[MOST_DIMENSIONS];
    bool is_output;
} Expected;

Expected input(const char *name, int dtypes, int64_t a, int64_t b, int64_t c, int64_t d); // Of four dimensions.
Expected output(const char *name, int dtypes, int dimensions, const int64_t *shape);

// Describe `object`, whose memory then lasts as long as the list `owners`.
// An input whose last dimension is strided is copied, and such an output is refused.
bool read_tensor(PyObject *owners, PyObject *object, Expected expected, Tensor *tensor);

// It is [batch, heads, queries, head_dim], with that many queries or with ANY number.
bool read_queries(PyObject *owners, PyObject *object, int64_t queries, Tensor *q);
bool check_kv_heads(const Tensor *q, long long kv_heads);
