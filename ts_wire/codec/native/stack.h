/* Tells when the thread's stack is nearly used up, so that a deep value is refused instead. */
#pragma once
#include "primitives.h"

/* Compilers inline a function that has one caller, unless its address is kept. */
static void *volatile kept_function;
static inline void keep_out_of_line(void *function) { kept_function = function; }

#if defined(__linux__) || defined(__APPLE__)
#include <pthread.h>

/* From 3.14 on, Python runs no code in the last 32 KiB, and ends the process in the last 16. */
#define PYTHON_RESERVE (PY_VERSION_HEX < 0x030E0000 ? 0 : 32 << 10)
/* The rest is kept free for the Python code that words an error, and for signal handlers. */
#define STACK_MARGIN (PYTHON_RESERVE + (12 << 10))

NEVER_INLINE uintptr_t ask_for_stack_end(void) {
#ifdef __APPLE__
    pthread_t self = pthread_self();
    return (uintptr_t)pthread_get_stackaddr_np(self) - pthread_get_stacksize_np(self);
#else
    pthread_attr_t attributes;
    void *lowest = NULL;
    size_t size;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0) return 0;
    pthread_attr_getstack(&attributes, &lowest, &size);
    pthread_attr_destroy(&attributes);
    return (uintptr_t)lowest;
#endif
}

/* The lowest address of this thread's stack. One that is unknown is 1, which no stack is near. */
static inline uintptr_t stack_end(void) {
    static __thread uintptr_t known;
    if (known == 0) known = ask_for_stack_end() | 1;
    return known;
}

/* The difference is unsigned, so this is false on some other stack, such as a coroutine's. */
ALWAYS_INLINE int is_stack_low(uintptr_t end) {
    return (uintptr_t)__builtin_frame_address(0) - end < STACK_MARGIN;
}
#else
static inline uintptr_t stack_end(void) { return 0; }
static inline int is_stack_low(uintptr_t end) { return 0; }
#endif
