//go:build !ckpt_remote

package main

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLinksNoHeavyDependency(t *testing.T) {
	imports, err := exec.Command("go", "list", "-deps", ".").Output()
	require.NoError(t, err)
	require.Contains(t, string(imports), "ckpt/checkpoint\n")
	require.NotRegexp(t, `(?i)aws|azure|google\.golang|cloud|hdfs|prometheus|purego`, string(imports))
}

func TestAURLIsNeverTakenForAPath(t *testing.T) {
	for _, root := range []string{"s3://b/x", " GS://b", "s3:/b", "s3//b", "hdfs:x", "other://b", "runs/s3://b", `"s3://b"`, ""} {
		_, _, err := openStore(t.Context(), root)
		require.ErrorContains(t, err, "ckpt_remote", root)
	}
	for _, root := range []string{"runs//mlp", "/tmp/12:30", "./s3:x"} {
		_, _, err := openStore(t.Context(), root)
		require.NoError(t, err, root)
	}
}
