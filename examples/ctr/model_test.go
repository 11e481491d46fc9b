package main

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestGradientsMatchFiniteDifferences(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	n, batch := network{4, 5, 3, 1}, []example{{click: 1}, {click: 0}}
	flat, input := make([]float32, n.size()), newMatrix(len(batch), n[0])
	for _, values := range [][]float32{flat, input.Data} {
		for i := range values {
			values[i] = random.Float32() - 0.3
		}
	}
	totalLoss := func() (loss float64) {
		for i, logit := range n.forward(flat, input)[len(n)-1].Data {
			loss -= math.Log(sigmoid(float64(logit * (2*batch[i].click - 1))))
		}
		return loss
	}
	slope := func(x *float32) float64 {
		const h = 1e-3
		defer func(old float32) { *x = old }(*x)
		*x += h
		above := totalLoss()
		*x -= 2 * h
		return (above - totalLoss()) / (2 * h)
	}
	weightGrad, inputGrad := n.backward(flat, input, batch)
	require.NotZero(t, weightGrad[0])
	for i := range flat {
		require.InDelta(t, slope(&flat[i])/float64(len(batch)), weightGrad[i], 1e-3, "weight %d", i)
	}
	for i := range input.Data {
		require.InDelta(t, slope(&input.Data[i]), inputGrad.Data[i], 1e-3, "input %d", i)
	}
}

func TestAUC(t *testing.T) {
	examples := []example{{click: 1}, {click: 1}, {}, {}}
	require.Equal(t, 1.0, auc(examples, []float32{3, 4, 1, 2}))
	require.Equal(t, 0.5, auc(examples, []float32{1, 1, 1, 1}))
	require.Equal(t, 0.625, auc(examples, []float32{2, 4, 2, 3}))
}

func TestReadCriteo(t *testing.T) {
	read := func(text string) ([]example, error) {
		path := filepath.Join(t.TempDir(), "rows")
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return readCriteo(path)
	}
	line := "1\t3\t-1" + strings.Repeat("\t", 11) + strings.Repeat("\t68fd1e6a", 25) + "\t\n"
	clean := line + "0" + line[1:]
	header, fromZero := "label", "label"
	for i := range numCounts {
		header += fmt.Sprint("\tI", i+1)
		fromZero += fmt.Sprint("\tint_", i)
	}
	for i := range numSlots {
		header += fmt.Sprint("\tC", i+1)
		fromZero += fmt.Sprint("\tcat_", i)
	}
	header += "\n"

	want, err := read(clean)
	require.NoError(t, err)
	require.Len(t, want, 2)
	require.Equal(t, [numCounts]float32{float32(math.Log(4))}, want[0].counts)
	require.Equal(t, []float32{1, 0}, []float32{want[0].click, want[1].click})
	require.NotEqual(t, want[0].keys[0], want[0].keys[1], "slots do not share rows")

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
