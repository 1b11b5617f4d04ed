// Runs work with the GIL released.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <exception>

namespace feedline {

// While the interpreter shuts down, asking for the GIL ends a daemon thread by unwinding its stack, which would abort
// the process in the C++ frames above. The thread sleeps here instead, as it does by itself from Python 3.14 on.
inline void take_gil_back(PyThreadState* state) {
    struct SleepIfUnwound {
        bool unwound = true;
        ~SleepIfUnwound() {
            while (unwound) ::pause();
        }
    } guard;
    PyEval_RestoreThread(state);
    guard.unwound = false;
}

template <class Work>
auto without_gil(Work work) {
    decltype(work()) result{};
    std::exception_ptr error;
    PyThreadState* const state = PyEval_SaveThread();
    try {
        result = work();
    } catch (const std::exception&) {
        error = std::current_exception();
    }
    take_gil_back(state);
    if (error) std::rethrow_exception(error);
    return result;
}

}  // namespace feedline
