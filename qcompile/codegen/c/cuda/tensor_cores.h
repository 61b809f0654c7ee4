/* PTX's wmma on 16 x 16 tiles in shared memory. All threads of a warp make the same call, and how a
 * tile is spread over their registers is the hardware's affair. NVRTC comes without mma.h. */

__device__ inline unsigned shared_address(const int &first) {
  return (unsigned)__cvta_generic_to_shared(&first);
}

/* Loads two words for each thread, from 16 rows of 16 signed bytes that are aligned to 32. */
__device__ inline void load_left_tile(int &fragment, const int &tile) {
  int *f = &fragment;
  asm volatile("wmma.load.a.sync.aligned.row.m16n16k16.shared.s8 {%0, %1}, [%2], 16;"
               : "=r"(f[0]), "=r"(f[1])
               : "r"(shared_address(tile))
               : "memory");
}

/* Loads the other operand likewise, from 16 columns. */
__device__ inline void load_right_tile(int &fragment, const int &tile) {
  int *f = &fragment;
  asm volatile("wmma.load.b.sync.aligned.col.m16n16k16.shared.s8 {%0, %1}, [%2], 16;"
               : "=r"(f[0]), "=r"(f[1])
               : "r"(shared_address(tile))
               : "memory");
}

__device__ inline void clear_tile(int &acc) {
  for (int k = 0; k < 8; k++) (&acc)[k] = 0;
}

/* Adds left x right to the accumulators, of which each thread holds eight. */
__device__ inline void multiply_tiles(int &acc, const int &left, const int &right) {
  int *s = &acc;
  const int *a = &left, *b = &right;
  asm volatile("wmma.mma.sync.aligned.row.col.m16n16k16.s32.s8.s8.s32 "
               "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11}, "
               "{%0, %1, %2, %3, %4, %5, %6, %7};"
               : "+r"(s[0]), "+r"(s[1]), "+r"(s[2]), "+r"(s[3]), "+r"(s[4]), "+r"(s[5]), "+r"(s[6]),
                 "+r"(s[7])
               : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]));
}

/* Stores the accumulators as 16 rows of 16 words, `stride` words apart and aligned to 32 bytes. */
__device__ inline void store_tile(int &tile, const int &acc, int stride) {
  const int *s = &acc;
  asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.shared.s32 "
               "[%0], {%1, %2, %3, %4, %5, %6, %7, %8}, %9;"
               :
               : "r"(shared_address(tile)), "r"(s[0]), "r"(s[1]), "r"(s[2]), "r"(s[3]), "r"(s[4]),
                 "r"(s[5]), "r"(s[6]), "r"(s[7]), "r"(stride)
               : "memory");
}
