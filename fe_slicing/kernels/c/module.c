/* The Python module. It checks the arrays' shapes and types, so that no loop can go out of bounds. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <dlfcn.h>

#include "loops.h"

static const char OPENMP[] = "fe_slicing.openmp";

enum { CORNERS = OPERANDS, NO_OPERAND = -1 };

typedef struct {
    PyObject *arrays[OPERANDS + 1], *openmp;
    Py_buffer views[OPERANDS + 1];
    int whole; /* The operand that is the whole array, which the windows' corners index. */
    int threads;
} Call;

static bool fail(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static bool open_views(Call *call) {
    bool is_arithmetic = call->arrays[FIRST_FACTOR];
    for (int i = 0; i <= CORNERS; i++) {
        int flags = PyBUF_STRIDES | (i == TARGET ? PyBUF_WRITABLE : 0) | (is_arithmetic ? PyBUF_FORMAT : 0);
        if (i == CORNERS) flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT;
        if (call->arrays[i] && PyObject_GetBuffer(call->arrays[i], &call->views[i], flags)) return false;
    }
    return true;
}

/* Whether the format is one of `codes`. Unaligned and byte-swapped arrays fail, since NumPy prefixes their formats. */
static bool has_format(const Py_buffer *view, const char *codes) {
    return view->format[0] && !view->format[1] && strchr(codes, view->format[0]);
}

static bool describe(const Call *call, Loop *loop, Cursor *origin) {
    const Py_buffer *pieces = &call->views[call->whole == TARGET ? SOURCE : TARGET];
    if (pieces->ndim > MOST_AXES) return fail("the arrays have too many axes");
    loop->rank = pieces->ndim;
    loop->itemsize = pieces->itemsize;
    for (int axis = 0; axis < loop->rank; axis++) loop->axes[axis] = (Axis){.length = pieces->shape[axis]};
    for (int operand = 0; operand < OPERANDS; operand++) {
        const Py_buffer *view = &call->views[operand];
        int lacks = operand == call->whole;
        origin->at[operand] = call->arrays[operand] ? view->buf : pieces->buf;
        if (!call->arrays[operand]) continue;
        if (view->ndim + lacks != loop->rank) return fail("the arrays differ in rank");
        if (view->itemsize != loop->itemsize) return fail("the arrays differ in item size");
        if (call->arrays[FIRST_FACTOR] && !has_format(view, "fd")) return fail("the arrays must hold plain floats");
        for (int axis = lacks; axis < loop->rank; axis++) {
            bool is_repeated = operand >= FIRST_FACTOR && view->shape[axis] == 1;
            if (!lacks && !is_repeated && view->shape[axis] != pieces->shape[axis])
                return fail("the arrays differ in shape");
            loop->axes[axis].stride[operand] = is_repeated ? 0 : view->strides[axis - lacks];
        }
    }
    return true;
}

static bool check_corners(const Call *call, const Loop *loop) {
    const Py_buffer *table = &call->views[CORNERS], *whole = &call->views[call->whole];
    if (table->itemsize != sizeof(int64_t) || !has_format(table, "lq")) return fail("the corners must be int64");
    if (table->ndim != 2 || table->shape[0] != loop->axes[0].length || table->shape[1] != whole->ndim)
        return fail("the corners must have a row for each window and a column for each axis");
    const int64_t *corner = table->buf;
    for (ptrdiff_t window = 0; window < table->shape[0]; window++)
        for (int axis = 0; axis < whole->ndim; axis++, corner++)
            if (*corner < 0 || *corner > whole->shape[axis] - loop->axes[axis + 1].length)
                return fail("a window lies outside the array");
    return true;
}

static bool execute(const Call *call) {
    Loop loop;
    Cursor origin;
    Team team = {call->threads, NULL};
    if (call->openmp != Py_None && !(team.openmp = PyCapsule_GetPointer(call->openmp, OPENMP))) return false;
    if (!describe(call, &loop, &origin) || (call->whole != NO_OPERAND && !check_corners(call, &loop))) return false;
    if (!call->views[TARGET].len || !call->views[SOURCE].len) return true;
    loop.plane = call->arrays[FIRST_FACTOR] ? multiply_add_plane(loop.itemsize) : copy_plane();
    PyThreadState *state = PyEval_SaveThread();
    if (call->whole == NO_OPERAND) {
        arrange(&loop);
        run(&loop, origin, team);
    } else {
        Windows windows = {call->whole, call->views[CORNERS].buf, call->views[call->whole].strides};
        run_windows(&loop, origin, &windows, team);
    }
    PyEval_RestoreThread(state);
    return true;
}

static PyObject *finish(Call *call, bool is_parsed) {
    bool succeeded = is_parsed && open_views(call) && execute(call);
    for (int i = 0; i <= CORNERS; i++) PyBuffer_Release(&call->views[i]);
    return succeeded ? Py_NewRef(Py_None) : NULL;
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Call call = {.whole = NO_OPERAND};
    PyObject **a = call.arrays;
    return finish(&call, PyArg_ParseTuple(arguments, "OOiO", a + TARGET, a + SOURCE, &call.threads, &call.openmp));
}

static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Call call = {.whole = SOURCE};
    PyObject **a = call.arrays;
    return finish(&call, PyArg_ParseTuple(arguments, "OOOiO", a + TARGET, a + SOURCE, a + CORNERS, &call.threads,
                                          &call.openmp));
}

static PyObject *blend(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Call call = {.whole = TARGET};
    PyObject **a = call.arrays;
    return finish(&call, PyArg_ParseTuple(arguments, "OOOOOiO", a + TARGET, a + SOURCE, a + CORNERS, a + FIRST_FACTOR,
                                          a + SECOND_FACTOR, &call.threads, &call.openmp));
}

static void free_openmp(PyObject *capsule) { PyMem_Free(PyCapsule_GetPointer(capsule, OPENMP)); }

static const void *library_of(const void *function) {
    Dl_info info;
    return function && dladdr(function, &info) ? info.dli_fbase : NULL;
}

static PyObject *openmp_of(PyObject *Py_UNUSED(module), PyObject *path) {
    const char *name = PyBytes_AsString(path);
    if (!name) return NULL;
    void *library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) Py_RETURN_NONE;
    OpenMp found = {dlsym(library, "GOMP_parallel"), dlsym(library, "omp_get_thread_num"),
                    dlsym(library, "omp_get_num_threads")};
    /* All three must come from one runtime. Otherwise each thread would see itself as the only thread. */
    const void *home = library_of(found.parallel);
    if (!home || home != library_of(found.thread_number) || home != library_of(found.thread_count)) Py_RETURN_NONE;
    OpenMp *kept = PyMem_Malloc(sizeof found);
    if (!kept) return PyErr_NoMemory();
    *kept = found;
    PyObject *capsule = PyCapsule_New(kept, OPENMP, free_openmp);
    if (!capsule) PyMem_Free(kept);
    return capsule;
}

static PyMethodDef methods[] = {
    {"openmp_of", openmp_of, METH_O, "openmp_of(path): the OpenMP runtime that a loaded library uses, or None"},
    {"copy", copy, METH_VARARGS, "copy(target, source, threads, openmp)"},
    {"gather", gather, METH_VARARGS, "gather(pieces, whole, corners, threads, openmp)"},
    {"blend", blend, METH_VARARGS, "blend(whole, pieces, corners, first, second, threads, openmp)"},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_loops", .m_methods = methods};

PyMODINIT_FUNC PyInit__loops(void) { return PyModuleDef_Init(&definition); }
