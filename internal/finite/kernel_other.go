//go:build !amd64 || purego

package finite

func skipFinite(data []byte, t *wordTest) int { return skipFiniteWords(data, t) }
