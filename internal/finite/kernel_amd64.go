//go:build !purego

package finite

import "golang.org/x/sys/cpu"

// skipFinite returns the length of the whole blocks at the start of data that hold only finite values.
func skipFinite(data []byte, t *wordTest) int {
	if cpu.X86.HasAVX2 {
		return skipFiniteVectors(data, t)
	}
	return skipFiniteWords(data, t)
}

//go:noescape
func skipFiniteVectors(data []byte, t *wordTest) int
