package criteo

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAUC(t *testing.T) {
	examples := []Example{{Click: 1}, {Click: 1}, {}, {}}
	require.Equal(t, 1.0, AUC(examples, []float32{3, 4, 1, 2}))
	require.Equal(t, 0.5, AUC(examples, []float32{1, 1, 1, 1}))
	require.Equal(t, 0.625, AUC(examples, []float32{2, 4, 2, 3}))
}

func TestReadCriteo(t *testing.T) {
	read := func(text string) ([]Example, error) {
		path := filepath.Join(t.TempDir(), "rows")
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return Read(path)
	}
	line := "1\t3\t-1" + strings.Repeat("\t", 11) + strings.Repeat("\t68fd1e6a", 25) + "\t\n"
	clean := line + "0" + line[1:]
	header, fromZero := "label", "label"
	for i := range Counts {
		header += fmt.Sprint("\tI", i+1)
		fromZero += fmt.Sprint("\tint_", i)
	}
	for i := range Slots {
		header += fmt.Sprint("\tC", i+1)
		fromZero += fmt.Sprint("\tcat_", i)
	}
	header += "\n"

	want, err := read(clean)
	require.NoError(t, err)
	require.Len(t, want, 2)
	require.Equal(t, [Counts]float32{float32(math.Log(4))}, want[0].Counts)
	require.Equal(t, []float32{1, 0}, []float32{want[0].Click, want[1].Click})
	require.NotEqual(t, want[0].Keys[0], want[0].Keys[1], "slots do not share rows")

	for name, text := range map[string]string{
		"commas and a header":  strings.ReplaceAll(header+clean, "\t", ","),
		"semicolons":           strings.ReplaceAll(clean, "\t", "; "),
		"Windows":              "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"title and blanks":     "Clicks, day 1\n\n" + header + "\t\t\n" + clean + "\n",
		"an Id column":         "Id\t" + header + "7\t" + line + "8\t0" + line[1:],
		"a data frame's index": "\t" + header + "0\t" + line + "1\t0" + line[1:],
		"another order":        strings.Replace(header, "label\tI1", "I1\tClick", 1) + "3\t1" + line[3:] + "3\t0" + line[3:],
		"names from 0":         fromZero + "\n" + clean,
		"upper case":           strings.ToUpper(clean),
		"decimals and quotes":  strings.ReplaceAll(clean, "\t3\t", "\t\"3.0\"\t"),
	} {
		got, err := read(text)
		require.NoError(t, err, name)
		require.Equal(t, want, got, name)
	}
	for message, text := range map[string]string{
		"line 3: 3 columns, want 40":             clean + "1\t2\t3\n",
		`line 1: the label is "2"`:               "2" + line[1:],
		`line 1: column 2 is "NaN"`:              strings.Replace(line, "\t3\t", "\tNaN\t", 1),
		`line 1: column 2 is "1.382"`:            strings.Replace(line, "\t3\t", "\t1.382\t", 1),
		"has 0 columns for Label":                strings.Replace(header, "label", "Id", 1) + clean,
		"has 2 columns for C1":                   strings.Replace(header, "C2\t", "C1\t", 1) + clean,
		"line 2: 40 columns, want 41":            "Id\t" + header + clean,
		"other columns need a header":            "7\t" + strings.TrimSpace(line) + "\tab\n",
		`starts with "click:0 dense_feature:0.5`: "click:0 dense_feature:0.5 1:737395\n",
		"not plain text":                         "\x1f\x8b\x08\x00",
	} {
		_, err := read(text)
		require.ErrorContains(t, err, message)
	}
}
