//go:build !purego

#include "textflag.h"

// TEST leaves the wordTest of 32 bytes in result.
#define TEST(offset, result) \
	VMOVDQU offset(SI)(AX*1), Y4 \
	VPXOR   Y4, Y8, result       \
	VPAND   result, Y9, result   \
	VPADDQ  result, Y10, result  \
	VPOR    Y4, Y11, Y4          \
	VPAND   result, Y4, result

// func skipFiniteVectors(data []byte, t *wordTest) int
TEXT ·skipFiniteVectors(SB), NOSPLIT, $0-40
	MOVQ         data_base+0(FP), SI
	MOVQ         data_len+8(FP), CX
	MOVQ         t+24(FP), DX
	ANDQ         $-128, CX
	XORQ         AX, AX
	VPBROADCASTQ 0(DX), Y8   // flip
	VPBROADCASTQ 8(DX), Y9   // mask
	VPBROADCASTQ 16(DX), Y10 // carry
	VPBROADCASTQ 24(DX), Y11 // anySign
	VPBROADCASTQ 32(DX), Y12 // signs

next:
	CMPQ   AX, CX
	JEQ    done
	TEST(0, Y0)
	TEST(32, Y1)
	TEST(64, Y2)
	TEST(96, Y3)
	VPOR   Y0, Y1, Y0
	VPOR   Y2, Y3, Y2
	VPOR   Y0, Y2, Y0
	VPTEST Y0, Y12
	JNE    done
	ADDQ   $128, AX
	JMP    next

done:
	VZEROUPPER
	MOVQ AX, ret+32(FP)
	RET
