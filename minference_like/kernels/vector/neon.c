// The kernels for NEON, which every 64-bit Arm CPU has.
#if defined(__aarch64__)
#include <arm_neon.h>

#define LANES 4
#define ROW_VECTORS 4 // With 32 registers, a product keeps 6 times 4 sums in them.
#include "types.h"

INLINE Vector splat(float number) { return (Vector)vdupq_n_f32(number); }
INLINE Vector larger(Vector a, Vector b) { return (Vector)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE Vector even_lanes(Vector a, Vector b) { return (Vector)vuzp1q_f32((float32x4_t)a, (float32x4_t)b); }
INLINE Vector odd_lanes(Vector a, Vector b) { return (Vector)vuzp2q_f32((float32x4_t)a, (float32x4_t)b); }

INLINE Words load_bytes(const void *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (Words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}

INLINE Words load_shorts(const void *from) { return (Words)vmovl_u16(vld1_u16(from)); }
INLINE void store_shorts(void *to, Words shorts) { vst1_u16(to, vmovn_u32((uint32x4_t)shorts)); }

INLINE Vector from_halves(Words halves) {
    return (Vector)vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)halves)));
}

INLINE Words to_halves(Vector numbers) {
    return (Words)vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)numbers)));
}

#define KERNELS neon_kernels
#include "kernels.h"
#endif
