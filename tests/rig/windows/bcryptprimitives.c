/* Wine 8 lacks this library, which every extension written in Rust needs; jsonschema has one. */
#include <windows.h>

#include <ntsecapi.h>

BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) { return RtlGenRandom(data, size); }
