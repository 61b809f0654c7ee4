/* Plain C++ helpers for kernels. Memory is passed as a reference to its first element. */

template <class To, class From> __device__ inline To reinterpret(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

/* As on a CPU, these return the second operand if the two are equal or either is NaN. */
template <class T> __device__ inline T smaller(T a, T b) { return a < b ? a : b; }
template <class T> __device__ inline T larger(T a, T b) { return a > b ? a : b; }
template <class T> __device__ inline bool differs(T a, T b) { return a < b || a > b; }

template <class T> __device__ inline T floor_div(T a, T b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class T> __device__ inline T floor_mod(T a, T b) { return a - floor_div(a, b) * b; }

template <class T> __device__ inline int load_word(const T &first) {
  return *reinterpret_cast<const int *>(&first);
}

template <class T> __device__ inline void copy_16_bytes(int &to, const T &from) {
  *reinterpret_cast<int4 *>(&to) = *reinterpret_cast<const int4 *>(&from);
}

__device__ inline void store_words(int &to, int a, int b, int c, int d) {
  *reinterpret_cast<int4 *>(&to) = int4{a, b, c, d};
}

/* Copies N adjacent words by one access. Both ends must be aligned to that many words. */
template <int N, class To, class From>
__device__ inline void copy_words(To &to, const From &from) {
  struct alignas(4 * N) Words {
    To at[N];
  };
  *reinterpret_cast<Words *>(&to) = *reinterpret_cast<const Words *>(&from);
}

/* The float16 number in the low bits. */
__device__ inline float widen_float16(int bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}
