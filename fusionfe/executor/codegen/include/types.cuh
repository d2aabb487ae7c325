// What primitives.cuh and its twin in the emulator have in common. They include it after defining DEV.
#pragma once

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

template <class To, class From> DEV To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;

#define INF_F bit_cast<float>(0x7f800000u)
#define NAN_F bit_cast<float>(0x7fc00000u)

// Bits<BYTES> is what one access of 1, 2, 4, 8 or 16 bytes moves.
template <int N> struct alignas(4 * N) Words { u32 w[N]; };
template <int BYTES> struct BitsOf { using type = Words<BYTES / 4>; };
template <> struct BitsOf<1> { using type = u8; };
template <> struct BitsOf<2> { using type = u16; };
template <> struct BitsOf<4> { using type = u32; };
template <int BYTES> using Bits = typename BitsOf<BYTES>::type;

// What will become of the data that a global access touches.
enum Hint {
  CACHED,    // The default. Loads that pass L1 by were 2 to 3% slower on an H100.
  LAST_USE,  // For stores: the first to leave L2.
  COHERENT,  // Another block wrote it during this launch.
};
