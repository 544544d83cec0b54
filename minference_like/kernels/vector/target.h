// Compiling the rest of a file for instructions that the rest of the extension must not assume.
#pragma once

// Older compilers lack AVX-512's bf16 products, and build the other instruction sets alone.
#if defined(__x86_64__) && (__GNUC__ >= 10 || __clang_major__ >= 9)
#define BUILDS_AVX512_BF16
#endif

#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
