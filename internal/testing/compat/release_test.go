package compat

import (
	"flag"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

var newRelease = flag.String("release", "", "record the module's Go API and RPCs in testdata/releases under this `name`")

const releasesDir = "testdata/releases"

// forEachRelease runs check as a subtest with each release's folder.
func forEachRelease(t *testing.T, check func(t *testing.T, dir string)) {
	releases, err := os.ReadDir(releasesDir)
	require.NoError(t, err)
	require.NotEmpty(t, releases)
	for _, release := range releases {
		t.Run(release.Name(), func(t *testing.T) { check(t, filepath.Join(releasesDir, release.Name())) })
	}
}

// Without -release it records into a temporary folder, so that recording is known
// to work on the day of a release.
func TestRecordRelease(t *testing.T) {
	dir := t.TempDir()
	current := publicPackages(t)
	if *newRelease != "" {
		dir = filepath.Join(releasesDir, *newRelease)
		require.NoError(t, os.Mkdir(dir, 0o777), "a release is recorded once, and never rewritten")
	}
	writeGoAPI(t, dir, current)
	writeRPCs(t, dir)

	require.Empty(t, goAPIBreaks(readGoAPI(t, dir), current))
	require.Empty(t, goAPIBreaks(current, readGoAPI(t, dir)))
	require.Equal(t, currentRPCs(t), readRPCs(t, dir))
}
