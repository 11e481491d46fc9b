package tensor

import (
	"bytes"
	"strconv"
	"strings"

	"github.com/ckpt/ckpt/internal/safetensors"
)

// parseHeader is safetensors.ParseHeader, but several times as fast on the headers
// that a Scope writes. It may return a name twice.
func parseHeader(header []byte, fileSize int64) ([]safetensors.Entry, error) {
	// The guess is right if it encodes to the same bytes.
	entries, dataSize := guessEntries(string(header[8:]))
	again, err := safetensors.EncodeHeader(entries, len(header))
	if err == nil && bytes.Equal(again, header) && int64(len(header))+dataSize == fileSize {
		return entries, nil
	}
	return safetensors.ParseHeader(header, fileSize)
}

// guessEntries stops at the first entry that is not as EncodeHeader would write it.
func guessEntries(text string) (entries []safetensors.Entry, dataSize int64) {
	next := func(end string) (field string) {
		field, text, _ = strings.Cut(text, end)
		return field
	}
	next(`"`)
	for text != "" {
		e := safetensors.Entry{Name: next(`":{"dtype":"`), DType: next(`","shape":[`), Shape: []int64{}}
		for extent := range strings.FieldsFuncSeq(next("]"), func(r rune) bool { return r == ',' }) {
			n, _ := strconv.ParseInt(extent, 10, 64)
			e.Shape = append(e.Shape, n)
		}
		size, err := safetensors.SizeOf(e.DType, e.Shape)
		if err != nil || safetensors.CheckName(e.Name) != nil || dataSize > 1<<56 {
			break
		}
		e.Size, dataSize = size, dataSize+size
		entries = append(entries, e)
		next(`]},"`)
	}
	return entries, dataSize
}
