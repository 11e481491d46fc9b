package compat

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/tools/go/packages"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// Checking types from source takes seconds, where a build for another platform takes minutes.
func TestCodeTypeChecksOnOtherPlatforms(t *testing.T) {
	testenv.Need(t, "CKPT_TEST_LONG")
	for _, system := range []string{"linux", "darwin"} {
		t.Run(system+"/arm64", func(t *testing.T) {
			loaded, err := packages.Load(&packages.Config{
				Mode:       packages.NeedName | packages.NeedImports | packages.NeedDeps | packages.NeedTypes,
				Env:        append(os.Environ(), "GOOS="+system, "GOARCH=arm64", "CGO_ENABLED=0"),
				BuildFlags: []string{"-tags=ckpt_slim,ckpt_remote"},
			}, testenv.Module+"/...")
			require.NoError(t, err)
			require.NotEmpty(t, loaded)
			for p := range packages.Postorder(loaded) {
				require.Empty(t, p.Errors, p.PkgPath)
			}
		})
	}
}
