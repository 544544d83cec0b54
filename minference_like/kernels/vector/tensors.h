// Reading tensors from Python, and refusing any that a kernel could not safely follow.
#pragma once

#include <Python.h>

#include "problems.h"

enum { FLOATS = FLOAT32 | BFLOAT16 | FLOAT16, ANY = -1 };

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

// Describe `object`, whose memory then lasts as long as the list `owners`.
// An input whose last dimension is strided is copied, and such an output is refused.
bool read_tensor(PyObject *owners, PyObject *object, Expected expected, Tensor *tensor);
