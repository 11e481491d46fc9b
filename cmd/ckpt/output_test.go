package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type writeLog []string

func (w *writeLog) Write(p []byte) (int, error) {
	*w = append(*w, string(p))
	return len(p), nil
}

func TestReportIsOneWrite(t *testing.T) {
	var writes writeLog
	a := &app{stdout: &writes}
	require.NoError(t, a.report(nil, func(t *table) {
		t.row("a", "b")
		t.linef("done")
	}))
	assert.Equal(t, writeLog{"a  b\ndone\n"}, writes)
}
