//go:build !purego

#include "textflag.h"

// func unzipVectors(even, odd, src []byte) int
TEXT ·unzipVectors(SB), NOSPLIT, $0-80
	MOVQ    even_base+0(FP), DI
	MOVQ    odd_base+24(FP), DX
	MOVQ    src_base+48(FP), SI
	MOVQ    even_len+8(FP), CX
	ANDQ    $-16, CX
	MOVQ    CX, ret+72(FP)
	XORQ    AX, AX
	PCMPEQB X4, X4
	PSRLW   $8, X4              // masks the even bytes

next:
	CMPQ     AX, CX
	JEQ      done
	MOVOU    (SI)(AX*2), X0
	MOVOU    16(SI)(AX*2), X1
	MOVO     X0, X2
	MOVO     X1, X3
	PAND     X4, X0
	PAND     X4, X1
	PACKUSWB X1, X0
	MOVOU    X0, (DI)(AX*1)
	PSRLW    $8, X2
	PSRLW    $8, X3
	PACKUSWB X3, X2
	MOVOU    X2, (DX)(AX*1)
	ADDQ     $16, AX
	JMP      next

done:
	RET

// func zipVectors(dst, even, odd []byte) int
TEXT ·zipVectors(SB), NOSPLIT, $0-80
	MOVQ dst_base+0(FP), DI
	MOVQ even_base+24(FP), SI
	MOVQ odd_base+48(FP), DX
	MOVQ even_len+32(FP), CX
	ANDQ $-16, CX
	MOVQ CX, ret+72(FP)
	XORQ AX, AX

next:
	CMPQ      AX, CX
	JEQ       done
	MOVOU     (SI)(AX*1), X0
	MOVOU     (DX)(AX*1), X1
	MOVO      X0, X2
	PUNPCKLBW X1, X0
	PUNPCKHBW X1, X2
	MOVOU     X0, (DI)(AX*2)
	MOVOU     X2, 16(DI)(AX*2)
	ADDQ      $16, AX
	JMP       next

done:
	RET
