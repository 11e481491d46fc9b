package paddle

import (
	"bytes"
	"encoding/binary"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
)

func u64(values ...uint64) string {
	data, _ := binary.Append(nil, binary.LittleEndian, values)
	return string(data)
}

const version = "\x00\x00\x00\x00"

func values(description, data string) string {
	return version + u64(uint64(len(description)))[:4] + description + data
}

var (
	plainRecord    = version + u64(0) + values("\x08\x05\x10\x01", "\x09\xe8\xb5\x41")
	lodRecord      = version + u64(1, 16, 0, 2) + values("\x08\x14\x10\x02\x10\x01", "ab")
	selectedRecord = version + u64(2, 8, 3, 100) + values("\x08\x16\x10\x02\x10\x01", "abcd")
	complexRecord  = version + u64(0) + values("\x08\x18", u64(1, 2))
)

func readRecords(file string) ([]Record, error) {
	return ReadRecords(strings.NewReader(file), int64(len(file)))
}

func TestReadsCombinedRecords(t *testing.T) {
	file := plainRecord + lodRecord + selectedRecord + complexRecord +
		version + u64(0) + values("\x08\x20\x10\x02", "ab") + version + u64(0) + values("\x08\x21\x10\x01", "c")
	records, err := readRecords(file)
	require.NoError(t, err)
	var got []map[string]string
	for _, record := range records {
		got = append(got, summarize(t, []byte(file), record))
	}
	require.Equal(t, []map[string]string{
		{"": "F32 [1] 09e8b541"},
		{"": "U8 [2, 1] 6162", ".lod.0": "U64 [2] 00000000000000000200000000000000"},
		{"": "BF16 [2, 1] 61626364", ".rows": "I64 [2] 08000000000000000300000000000000", ".height": "I64 [] 6400000000000000"},
		{"": "F64 [2] 01000000000000000200000000000000"},
		{"": "F8_E4M3 [2] 6162"},
		{"": "F8_E5M2 [1] 63"},
	}, got)
}

func TestRefusesBadRecords(t *testing.T) {
	const huge = "\x10\x80\x80\x80\x80\x80\x80\x80\x80\x20"
	for want, file := range map[string]string{
		"unknown version 1":                    "\x01" + plainRecord[1:],
		"LoD levels; the limit is 64":          version + u64(1<<60),
		"4611686018427387904 bytes":            version + u64(1, 1<<62),
		"unknown element type 7":               version + u64(0) + values("\x08\x07", ""),
		"malformed tensor description":         version + u64(0) + values("\x10\x01", ""),
		"the limit is 1024":                    version + u64(0) + version + "\xff\xff\xff\x7f",
		"impossible tensor shape":              version + u64(0) + values("\x08\x05"+huge+huge, ""),
		"2305843009213693952 bytes":            version + u64(0) + values("\x08\x14"+huge, ""),
		"record 1, at offset 28: the file end": plainRecord + "\x00",
	} {
		_, err := readRecords(file)
		require.ErrorContains(t, err, want)
	}
	for size := range len(lodRecord) {
		_, err := readRecords(lodRecord[:size])
		require.ErrorIs(t, err, infile.ErrTruncated, "cut to %d bytes", size)
	}
}

func TestCopyNoticesAShrunkenFile(t *testing.T) {
	records, err := readRecords(plainRecord)
	require.NoError(t, err)
	err = records[0][0].Copy(new(bytes.Buffer), strings.NewReader(plainRecord[:len(plainRecord)-1]))
	require.ErrorIs(t, err, infile.ErrTruncated)
}

func FuzzReadRecords(f *testing.F) {
	for _, file := range []string{plainRecord + lodRecord, selectedRecord, complexRecord} {
		f.Add(file)
	}
	f.Fuzz(func(t *testing.T, file string) {
		records, _ := readRecords(file)
		for _, record := range records {
			summarize(t, []byte(file), record)
		}
	})
}
