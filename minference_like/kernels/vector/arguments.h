// From Python's arguments to the problems of problems.h. No kernel follows a pointer that these have not checked.
//
// `arguments` is the tuple that the launcher of that kernel builds. What a problem points to lasts as long as the
// list `owners`. They return false with a Python exception set if they fail.
#pragma once

#include <Python.h>

#include "problems.h"

// Attention and the scoring of probes share these arguments.
bool read_scoring(PyObject *owners, PyObject *fields, Scoring *scoring);

bool read_attention(PyObject *owners, PyObject *arguments, Attention *problem);
bool read_sampling(PyObject *owners, PyObject *arguments, Sampling *problem);
bool read_probing(PyObject *owners, PyObject *arguments, Probing *problem);
bool read_normalising(PyObject *owners, PyObject *arguments, Normalising *problem);
bool read_ranking(PyObject *owners, PyObject *arguments, Ranking *problem);
bool read_cut(PyObject *owners, PyObject *arguments, Cut *problem);
bool read_rough_scoring(PyObject *owners, PyObject *arguments, RoughScoring *problem);
