// Running tasks on PyTorch's threads. A thread takes the next task when it is free, so a busy core delays no other.
#include <Python.h>

#include <stdatomic.h>
#include <time.h>

#include "problems.h"
#include "threads.h"

static const double SECONDS_BETWEEN_SIGNAL_CHECKS = 0.1;
static const size_t ALIGNMENT = 64;

ParallelFor parallel_for;

typedef struct {
    Task task;
    const void *context;
    int64_t count;
    int64_t scratch_bytes;
    atomic_int_fast64_t next;
    atomic_bool out_of_memory;
    unsigned long calling_thread;
    PyThreadState *python; // It and `interrupted` belong to the calling thread alone.
    bool interrupted;
} Run;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void *aligned_memory(int64_t bytes) {
    void *memory = NULL;
    return posix_memalign(&memory, ALIGNMENT, (size_t)most(bytes, 1)) == 0 ? memory : NULL;
}

// It is worded as PyTorch's own error is, so that a prefill makes room and tries again.
static void raise_out_of_memory(void) {
    PyErr_SetString(PyExc_RuntimeError, "The vector kernel can't allocate memory.");
}

void *allocate(int64_t bytes) {
    void *memory = aligned_memory(bytes);
    if (memory == NULL)
        raise_out_of_memory();
    return memory;
}

static void cancel_remaining_tasks(Run *run) { atomic_store(&run->next, run->count); }

// Let Python handle a pending signal. If its handler raises, as Ctrl-C's does, the run ends with that exception.
static void check_signals(Run *run) {
    PyEval_RestoreThread(run->python);
    if (PyErr_CheckSignals() != 0) {
        run->interrupted = true;
        cancel_remaining_tasks(run);
    }
    run->python = PyEval_SaveThread();
}

// Every thread runs this once. It ignores the range that PyTorch has dealt it.
static void work(int64_t begin, int64_t end, void *context) {
    (void)begin;
    (void)end;
    Run *run = context;
    void *scratch = aligned_memory(run->scratch_bytes);
    if (scratch == NULL) {
        atomic_store(&run->out_of_memory, true);
        cancel_remaining_tasks(run);
        return;
    }
    bool is_caller = PyThread_get_thread_ident() == run->calling_thread;
    double last_check = now();
    for (int64_t index = atomic_fetch_add(&run->next, 1); index < run->count; index = atomic_fetch_add(&run->next, 1)) {
        run->task(run->context, index, scratch);
        if (is_caller && now() - last_check > SECONDS_BETWEEN_SIGNAL_CHECKS) {
            check_signals(run);
            last_check = now();
        }
    }
    free(scratch);
}

bool run_tasks(Task task, const void *context, int64_t count, int64_t scratch_bytes) {
    Run run = {.task = task, .context = context, .count = count, .scratch_bytes = scratch_bytes};
    run.calling_thread = PyThread_get_thread_ident();
    run.python = PyEval_SaveThread();
    int32_t status = parallel_for(0, count, 1, work, &run);
    PyEval_RestoreThread(run.python);
    if (run.interrupted)
        return false;
    if (atomic_load(&run.out_of_memory)) {
        raise_out_of_memory();
        return false;
    }
    if (status != 0) {
        PyErr_SetString(PyExc_RuntimeError, "PyTorch could not run the vector kernel on its threads.");
        return false;
    }
    return true;
}
