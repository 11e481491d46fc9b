package format

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Memory is measured as all that is allocated, garbage included, which is several
// times the peak.
func TestHostileManifestNeedsLittleMemory(t *testing.T) {
	const size, multiple = 256 << 10, 40
	places := map[string]string{
		"shares":    `"shares":[%s]`,
		"ancestors": `"ancestors":[%s]`,
		"files":     `"shares":[{"files":[%s]}]`,
		"blocks":    `"shares":[{"blocks":[%s]}]`,
		"offsets":   `"shares":[{"blocks":[{"offset":[%s]}]}]`,
		"meta":      `"shares":[{"meta":[%s]}]`,
		"sources":   `"shares":[{"files":[{"packed":{"sources":[%s]}}]}]`,
		"pieces":    `"shares":[{"files":[{"packed":{"pieces":[%s]}}]}]`,
		"checksums": `"shares":[{"files":[{"checksums":[%s]}]}]`,
		"rng":       `"status":{"rng":[%s]}`,
	}
	padded := "{" + strings.Repeat(" ", shortestElement) + "}"
	bodies := map[string]string{}
	for name, place := range places {
		for _, element := range []string{"{}", "null", "0", `""`, `"0 0 1"`, padded} {
			bodies[name+" of "+element] = fmt.Sprintf(place, strings.Repeat(element+",", size/(len(element)+1))+element)
		}
	}
	var pairs strings.Builder
	for i := 0; pairs.Len() < size; i++ {
		fmt.Fprintf(&pairs, `"%x":"0",`, i)
	}
	for _, name := range []string{"labels", "metrics"} {
		bodies[name] = fmt.Sprintf(`"status":{%q:{%s"":"0"}}`, name, pairs.String())
	}

	for name, body := range bodies {
		data := withChecksum(`"version":1,` + body + "}")
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Decode(1, data)
		runtime.ReadMemStats(&after)
		require.ErrorIs(t, err, ErrCorrupt, name)
		if times := int(after.TotalAlloc-before.TotalAlloc) / len(data); times > multiple {
			t.Errorf("%s: allocated %d times the manifest's size", name, times)
		}
	}
}
