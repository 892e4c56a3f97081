// Products by a warpgroup (wgmma): sums (64 x N) += a (64 x 16) . b (N x 16)^T, in bf16 or f16, asynchronously.
//
//   begin_products(sums);  multiply_add<T>(sums, a, b, keep) ...;  end_product_group();  wait_for_products<0>(sums);
//
// Lane l of warp w holds in sums[i] row 16 w + l / 4 + 8 (i / 2 % 2) and column 8 (i / 4) + 2 (l % 4) + i % 2.
// So sums[8 j] to sums[8 j + 7], narrowed in pairs, are the four words of an `a` for columns 16 j to 16 j + 15.
#pragma once

#include <type_traits>

#include "gpu/sm90/warpgroup.cuh"

namespace rl::gpu::sm90 {

constexpr int kProductRows = 64;
constexpr int kProductDepth = 16;
constexpr int kPanelWidth = 64;  // the elements in a row of a swizzled box

// Which index runs along the rows of an operand's swizzled boxes (see tma.cuh): the summed one, or the other.
enum class Major { kDepth, kOuter };

// An operand in shared memory: one or more boxes, `panel_bytes` apart, that continue each other's rows.
template <Major kMajor>
struct Operand {
  uint32_t word;  // the low half of the hardware's descriptor

  // Only an outer-major `b` with N above 64 needs `panel_bytes`.
  RL_FN static Operand at(const void* box, int panel_bytes = 0) {
    return {(shared_address(box) & 0x3ffff) >> 4 | static_cast<uint32_t>(panel_bytes) >> 4 << 16};
  }
  RL_FN Operand plus_bytes(int bytes) const { return {word + (bytes >> 4)}; }
  // The operand of product number `step` along the depth. Only a depth-major one past 64 needs `panel_bytes`.
  RL_FN Operand step(int step, int panel_bytes = 0) const {
    return plus_bytes(kMajor == Major::kDepth ? step / 4 * panel_bytes + step % 4 * 32 : step * kProductDepth * 128);
  }

  // The high half says: the 128-byte swizzle, and 1024 bytes from eight rows to the next.
  RL_FN uint64_t descriptor() const { return uint64_t{0x40000040} << 32 | word; }
};

// Keeps the compiler from moving uses of these registers across this point.
template <int kCount>
RL_FN void pin(float (&values)[kCount]) {
  RL_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}
template <int kCount>
RL_FN void pin(uint32_t (&values)[kCount]) {
  RL_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}
template <class T, int kCount, int kInner>
RL_FN void pin(T (&values)[kCount][kInner]) {
  RL_UNROLL
  for (int i = 0; i < kCount; ++i) pin(values[i]);
}

// Before the first product, and after any other access to its registers: pass those arrays.
template <class... Registers>
RL_FN void begin_products(Registers&... registers) {
  (pin(registers), ...);
  RL_SM90A_ASM("wgmma.fence.sync.aligned;" ::: "memory");
}
RL_FN void end_product_group() { RL_SM90A_ASM("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Until all but the last groups are done. Pass the arrays that are then free to use.
template <int kUnfinished, class... Registers>
RL_FN void wait_for_products(Registers&... registers) {
  RL_SM90A_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kUnfinished) : "memory");
  (pin(registers), ...);
}

template <class T>
struct PtxTypes {
  static constexpr char kNames[] = ".bf16.bf16";
};
template <>
struct PtxTypes<f16> {
  static constexpr char kNames[] = ".f16.f16";
};

// multiply_add<T>(float (&sums)[N / 2], a, Operand b, bool keep = true), for any N up to 256 that is a multiple of 8.
// `a` is an Operand or four words. Unless `keep`, the sums start from zero.
// An asm statement numbers its operands, so each N lists those of its sums, and then the eight that follow.
#define RL_PLACES(i, j, k, l) ", %" #i ", %" #j ", %" #k ", %" #l
#define RL_SUMS(i, j, k, l) , "+f"(sums[i]), "+f"(sums[j]), "+f"(sums[k]), "+f"(sums[l])
#define RL_PRODUCT(n, keep, types, operands, transposes, ...)                                                         \
  RL_SM90A_ASM("{ .reg .pred p; setp.ne.b32 p, %" #keep ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32%" #types \
               " {%0, %1, %2, %3" RL_TO_##n(RL_PLACES) "}, " operands ", p, 1, 1, " transposes "; }"                  \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])RL_TO_##n(RL_SUMS)                         \
               : __VA_ARGS__)
#define RL_WIDTH(n, o0, o1, o2, o3, o4, o5, o6, o7)                                                       \
  template <class T, Major kA, Major kB>                                                                  \
  RL_FN void multiply_add(float(&sums)[n / 2], Operand<kA> a, Operand<kB> b, bool keep = true) {          \
    RL_PRODUCT(n, o0, o1, "%" #o2 ", %" #o3, "%" #o4 ", %" #o5, "r"(int{keep}), "C"(PtxTypes<T>::kNames), \
               "l"(a.descriptor()), "l"(b.descriptor()), "n"(int{kA == Major::kOuter}),                   \
               "n"(int{kB == Major::kOuter}));                                                            \
  }                                                                                                       \
  template <class T, Major kB>                                                                            \
  RL_FN void multiply_add(float(&sums)[n / 2], const uint32_t(&a)[4], Operand<kB> b, bool keep = true) {  \
    RL_PRODUCT(n, o0, o1, "{%" #o2 ", %" #o3 ", %" #o4 ", %" #o5 "}, %" #o6, "%" #o7, "r"(int{keep}),     \
               "C"(PtxTypes<T>::kNames), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), \
               "n"(int{kB == Major::kOuter}));                                                            \
  }

#define RL_TO_8(F)
#define RL_TO_16(F) RL_TO_8(F) F(4, 5, 6, 7)
#define RL_TO_24(F) RL_TO_16(F) F(8, 9, 10, 11)
#define RL_TO_32(F) RL_TO_24(F) F(12, 13, 14, 15)
#define RL_TO_40(F) RL_TO_32(F) F(16, 17, 18, 19)
#define RL_TO_48(F) RL_TO_40(F) F(20, 21, 22, 23)
#define RL_TO_56(F) RL_TO_48(F) F(24, 25, 26, 27)
#define RL_TO_64(F) RL_TO_56(F) F(28, 29, 30, 31)
#define RL_TO_72(F) RL_TO_64(F) F(32, 33, 34, 35)
#define RL_TO_80(F) RL_TO_72(F) F(36, 37, 38, 39)
#define RL_TO_88(F) RL_TO_80(F) F(40, 41, 42, 43)
#define RL_TO_96(F) RL_TO_88(F) F(44, 45, 46, 47)
#define RL_TO_104(F) RL_TO_96(F) F(48, 49, 50, 51)
#define RL_TO_112(F) RL_TO_104(F) F(52, 53, 54, 55)
#define RL_TO_120(F) RL_TO_112(F) F(56, 57, 58, 59)
#define RL_TO_128(F) RL_TO_120(F) F(60, 61, 62, 63)
#define RL_TO_136(F) RL_TO_128(F) F(64, 65, 66, 67)
#define RL_TO_144(F) RL_TO_136(F) F(68, 69, 70, 71)
#define RL_TO_152(F) RL_TO_144(F) F(72, 73, 74, 75)
#define RL_TO_160(F) RL_TO_152(F) F(76, 77, 78, 79)
#define RL_TO_168(F) RL_TO_160(F) F(80, 81, 82, 83)
#define RL_TO_176(F) RL_TO_168(F) F(84, 85, 86, 87)
#define RL_TO_184(F) RL_TO_176(F) F(88, 89, 90, 91)
#define RL_TO_192(F) RL_TO_184(F) F(92, 93, 94, 95)
#define RL_TO_200(F) RL_TO_192(F) F(96, 97, 98, 99)
#define RL_TO_208(F) RL_TO_200(F) F(100, 101, 102, 103)
#define RL_TO_216(F) RL_TO_208(F) F(104, 105, 106, 107)
#define RL_TO_224(F) RL_TO_216(F) F(108, 109, 110, 111)
#define RL_TO_232(F) RL_TO_224(F) F(112, 113, 114, 115)
#define RL_TO_240(F) RL_TO_232(F) F(116, 117, 118, 119)
#define RL_TO_248(F) RL_TO_240(F) F(120, 121, 122, 123)
#define RL_TO_256(F) RL_TO_248(F) F(124, 125, 126, 127)

RL_WIDTH(8, 4, 5, 6, 7, 8, 9, 10, 11)
RL_WIDTH(16, 8, 9, 10, 11, 12, 13, 14, 15)
RL_WIDTH(24, 12, 13, 14, 15, 16, 17, 18, 19)
RL_WIDTH(32, 16, 17, 18, 19, 20, 21, 22, 23)
RL_WIDTH(40, 20, 21, 22, 23, 24, 25, 26, 27)
RL_WIDTH(48, 24, 25, 26, 27, 28, 29, 30, 31)
RL_WIDTH(56, 28, 29, 30, 31, 32, 33, 34, 35)
RL_WIDTH(64, 32, 33, 34, 35, 36, 37, 38, 39)
RL_WIDTH(72, 36, 37, 38, 39, 40, 41, 42, 43)
RL_WIDTH(80, 40, 41, 42, 43, 44, 45, 46, 47)
RL_WIDTH(88, 44, 45, 46, 47, 48, 49, 50, 51)
RL_WIDTH(96, 48, 49, 50, 51, 52, 53, 54, 55)
RL_WIDTH(104, 52, 53, 54, 55, 56, 57, 58, 59)
RL_WIDTH(112, 56, 57, 58, 59, 60, 61, 62, 63)
RL_WIDTH(120, 60, 61, 62, 63, 64, 65, 66, 67)
RL_WIDTH(128, 64, 65, 66, 67, 68, 69, 70, 71)
RL_WIDTH(136, 68, 69, 70, 71, 72, 73, 74, 75)
RL_WIDTH(144, 72, 73, 74, 75, 76, 77, 78, 79)
RL_WIDTH(152, 76, 77, 78, 79, 80, 81, 82, 83)
RL_WIDTH(160, 80, 81, 82, 83, 84, 85, 86, 87)
RL_WIDTH(168, 84, 85, 86, 87, 88, 89, 90, 91)
RL_WIDTH(176, 88, 89, 90, 91, 92, 93, 94, 95)
RL_WIDTH(184, 92, 93, 94, 95, 96, 97, 98, 99)
RL_WIDTH(192, 96, 97, 98, 99, 100, 101, 102, 103)
RL_WIDTH(200, 100, 101, 102, 103, 104, 105, 106, 107)
RL_WIDTH(208, 104, 105, 106, 107, 108, 109, 110, 111)
RL_WIDTH(216, 108, 109, 110, 111, 112, 113, 114, 115)
RL_WIDTH(224, 112, 113, 114, 115, 116, 117, 118, 119)
RL_WIDTH(232, 116, 117, 118, 119, 120, 121, 122, 123)
RL_WIDTH(240, 120, 121, 122, 123, 124, 125, 126, 127)
RL_WIDTH(248, 124, 125, 126, 127, 128, 129, 130, 131)
RL_WIDTH(256, 128, 129, 130, 131, 132, 133, 134, 135)
#undef RL_WIDTH
#undef RL_PRODUCT
#undef RL_SUMS
#undef RL_PLACES

}  // namespace rl::gpu::sm90
