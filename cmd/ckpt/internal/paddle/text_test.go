package paddle

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

const cleanDump = "7 1 0 0.5 2 1 -1.5e-05 3\n18446744073709551615 2 1 0 1 0 -nan inf\n"

func gzipped(text string) string {
	var out bytes.Buffer
	w, _ := gzip.NewWriterLevel(&out, gzip.BestSpeed)
	_, _ = w.Write([]byte(text))
	_ = w.Close()
	return out.String()
}

func scanSparse(dump string) (rows []string, err error) {
	err = ScanSparse(strings.NewReader(dump), func(key uint64, values []float32) error {
		rows = append(rows, fmt.Sprint(key, values))
		return nil
	})
	return rows, err
}

func TestUntidyDumpsReadLikeCleanOnes(t *testing.T) {
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(cleanDump)
	require.NoError(t, err)
	for name, dump := range map[string]string{
		"clean":           cleanDump,
		"CRLF":            strings.ReplaceAll(cleanDump, "\n", "\r\n"),
		"CR":              strings.ReplaceAll(cleanDump, "\n", "\r"),
		"blank lines":     "\n" + strings.ReplaceAll(cleanDump, "\n", "\n \r\n\n"),
		"trailing spaces": strings.ReplaceAll(cleanDump, "\n", "  \n"),
		"tabs":            strings.ReplaceAll(cleanDump, " ", "\t"),
		"byte order mark": "\ufeff" + cleanDump,
		"UTF-16":          utf16,
	} {
		for _, file := range []string{dump, gzipped(dump), gzipped(dump[:9]) + gzipped(dump[9:])} {
			rows, err := scanSparse(file)
			require.NoError(t, err, name)
			require.Equal(t, []string{"7 [1 0 0.5 2 1 -1.5e-05 3]", "18446744073709551615 [2 1 0 1 0 NaN +Inf]"}, rows, name)
			sparse, ok := SniffDump(strings.NewReader(file))
			require.True(t, sparse && ok, name)
		}
	}
}

func TestRefusesBadDumps(t *testing.T) {
	for want, dump := range map[string]string{
		`line 3: the key "-1"`:          cleanDump + "-1 0 0 0 0 0 0\n",
		`line 2: "0,5" is not a float`:  "\n1 0 0 0 0 0 0,5\n",
		`"1e99" is not a float32`:       "1 0 0 0 0 0 1e99\n",
		"line 1: the row has 2 values":  "1 0 0\n",
		"line 1 is longer than the lim": gzipped(strings.Repeat("0", 2*maxLine)),
		"gzip: the file ends early":     gzipped(cleanDump)[:40],
		"expands more than the limit":   strings.Repeat(gzipped(strings.Repeat(strings.Repeat(" ", 9999)+"\n", 100)), 1000),
	} {
		_, err := scanSparse(dump)
		require.ErrorContains(t, err, want)
	}
}

func TestDumpCutAtAnyByteGivesNoOtherNumbers(t *testing.T) {
	whole, err := scanSparse(cleanDump)
	require.NoError(t, err)
	for size := 1; size < len(cleanDump); size++ {
		cut := cleanDump[:size]
		rows, err := scanSparse(cut)
		require.Subset(t, whole, rows, cut)
		if !strings.HasSuffix(cut, "\n") {
			require.ErrorIs(t, err, errCutLine, cut)
			require.ErrorIs(t, ScanDense(strings.NewReader(cut), func([]float32) error { return nil }), errCutLine, cut)
		}
		_, isDump := SniffDump(strings.NewReader(cut))
		require.True(t, isDump, cut)
	}
	packed := gzipped(cleanDump)
	for size := 1; size < len(packed); size++ {
		_, err := scanSparse(packed[:size])
		require.Error(t, err, "gzip cut to %d bytes", size)
	}
}

func TestParsesNames(t *testing.T) {
	for name, want := range map[string]DumpName{"part-001-00017.gz": {true, 17}, "part-002": {false, 2}} {
		got, ok := ParseDumpName(name)
		require.True(t, ok)
		require.Equal(t, want, got)
	}
	_, ok := ParseDumpName("part-001.bak")
	require.False(t, ok)

	number, complete, ok := CheckpointNumber("__paddle_checkpoint__.10")
	require.Equal(t, []any{int64(10), true, true}, []any{number, complete, ok})
	_, complete, ok = CheckpointNumber("__paddle_checkpoint__.11.tmp")
	require.True(t, ok && !complete)
}

func TestReadStatus(t *testing.T) {
	status, err := ReadStatus(strings.NewReader(`{"epoch_no": 2, "key": "exe_main", "hash_key": null, "checkpoint_no": 5}`))
	require.NoError(t, err)
	require.EqualValues(t, 3, status.Epoch)
	require.Equal(t, map[string]string{"paddle.epoch_no": "2", "paddle.key": "exe_main", "paddle.checkpoint_no": "5"}, status.Labels)

	for _, bad := range []string{"", "[]", "{}", `{"epoch_no": -2}`, `{"epoch_no": 1.5}`, strings.Repeat(" ", 2<<20)} {
		_, err := ReadStatus(strings.NewReader(bad))
		require.ErrorContains(t, err, "the train status")
	}
}

func FuzzScanDump(f *testing.F) {
	f.Add(cleanDump)
	f.Add(gzipped(cleanDump))
	f.Fuzz(func(t *testing.T, dump string) {
		rows, err := scanSparse(dump)
		if err != nil {
			return
		}
		lines := 0
		require.NoError(t, ScanDense(strings.NewReader(dump), func([]float32) error { lines++; return nil }))
		require.Len(t, rows, lines)
	})
}

func FuzzReadStatus(f *testing.F) {
	f.Add(`{"epoch_no": -1, "name": "range", "exe_status": {"a": "{}"}}`)
	f.Fuzz(func(t *testing.T, text string) {
		if status, err := ReadStatus(strings.NewReader(text)); err == nil {
			require.GreaterOrEqual(t, status.Epoch, int64(0))
			require.NoError(t, status.Validate())
		}
	})
}
