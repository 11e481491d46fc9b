#include "textflag.h"

TEXT ·Line(SB), NOSPLIT, $0-8
	MOVQ       p+0(FP), AX
	PREFETCHT0 (AX)
	RET

TEXT ·Span(SB), NOSPLIT, $0-16
	MOVQ       p+0(FP), AX
	MOVQ       bytes+8(FP), BX
	PREFETCHT0 (AX)
	PREFETCHT0 -1(AX)(BX*1)
	SHRQ       $1, BX
	PREFETCHT0 (AX)(BX*1)
	RET
