// Package numbers decodes, sums and rounds the little-endian numbers of tensors.
package numbers

import (
	"encoding/binary"
	"math"
)

// A Type decodes the little-endian numbers of one dtype.
type Type struct {
	Size   int
	Decode func([]byte) float64
}

var le = binary.LittleEndian

var float32Type = Type{4, func(b []byte) float64 { return float64(math.Float32frombits(le.Uint32(b))) }}

// Types has the dtypes that are decoded, by safetensors name.
// A complex number counts as its two parts.
var Types = map[string]Type{
	"BOOL":    {1, func(b []byte) float64 { return float64(b[0]) }},
	"U8":      {1, func(b []byte) float64 { return float64(b[0]) }},
	"I8":      {1, func(b []byte) float64 { return float64(int8(b[0])) }},
	"U16":     {2, func(b []byte) float64 { return float64(le.Uint16(b)) }},
	"I16":     {2, func(b []byte) float64 { return float64(int16(le.Uint16(b))) }},
	"U32":     {4, func(b []byte) float64 { return float64(le.Uint32(b)) }},
	"I32":     {4, func(b []byte) float64 { return float64(int32(le.Uint32(b))) }},
	"U64":     {8, func(b []byte) float64 { return float64(le.Uint64(b)) }},
	"I64":     {8, func(b []byte) float64 { return float64(int64(le.Uint64(b))) }},
	"F8_E4M3": {1, func(b []byte) float64 { return fromE4M3(b[0]) }},
	"F8_E5M2": {1, func(b []byte) float64 { return fromFloat16(uint16(b[0]) << 8) }},
	"F16":     {2, func(b []byte) float64 { return fromFloat16(le.Uint16(b)) }},
	"BF16":    {2, func(b []byte) float64 { return float64(math.Float32frombits(uint32(le.Uint16(b)) << 16)) }},
	"F32":     float32Type,
	"C64":     float32Type,
	"F64":     {8, func(b []byte) float64 { return math.Float64frombits(le.Uint64(b)) }},
}

// fromFloat16 moves the bits into a float32, then corrects the exponent's bias.
func fromFloat16(h uint16) float64 {
	sign, magnitude := uint32(h>>15)<<31, uint32(h&0x7fff)<<13
	if h&0x7c00 == 0x7c00 {
		return float64(math.Float32frombits(sign | magnitude | 0x7f800000))
	}
	return float64(math.Float32frombits(sign|magnitude)) * 0x1p112
}

// fromE4M3 is the same for a format that has one NaN and no infinity.
func fromE4M3(b byte) float64 {
	if b&0x7f == 0x7f {
		return math.NaN()
	}
	return float64(math.Float32frombits(uint32(b>>7)<<31|uint32(b&0x7f)<<20)) * 0x1p120
}
