package compat

import (
	"archive/zip"
	"bytes"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/gcexportdata"
	"golang.org/x/tools/go/packages"
)

const (
	module = "github.com/ckpt/ckpt"

	// goAPIFile has an entry of export data for each public package, named by its
	// import path and exportSuffix.
	goAPIFile    = "api.zip"
	exportSuffix = ".x"
)

func TestGoAPIIsCompatible(t *testing.T) {
	current := publicPackages(t)
	forEachRelease(t, func(t *testing.T, dir string) {
		for _, change := range goAPIBreaks(readGoAPI(t, dir), current) {
			t.Errorf("incompatible change: %s", change)
		}
	})
}

func TestWhichChangesBreakTheGoAPI(t *testing.T) {
	const released = "type Options struct{ Size int }; type Store interface{ Get() }; func Open(Options) {}"
	dir := t.TempDir()
	writeGoAPI(t, dir, []*types.Package{compile(t, released)})

	for _, c := range []struct{ name, old, new, want string }{
		{"new function", "func Open", "func Close() {}; func Open", ""},
		{"new field", "Size int", "Size, Count int", ""},
		{"renamed, with an alias", "type Options struct", "type Options = Settings; type Settings struct", ""},
		{"alias in a signature", "func Open(Options)", "type Settings = Options; func Open(Settings)", ""},
		{"incomparable field", "Size int", "Size int; Names []string", "Options: old is comparable, new is not"},
		{"incomparable unexported field", "Size int", "Size int; done func()", "Options: old is comparable, new is not"},
		{"new interface method", "Get()", "Get(); Put()", "Store.Put: added"},
		{"removed function", "func Open", "func open", "Open: removed"},
	} {
		t.Run(c.name, func(t *testing.T) {
			require.Contains(t, released, c.old)
			changed := compile(t, strings.Replace(released, c.old, c.new, 1))
			breaks := goAPIBreaks(readGoAPI(t, dir), []*types.Package{changed})
			if c.want == "" {
				require.Empty(t, breaks)
			} else {
				require.Equal(t, []string{"./sample." + c.want}, breaks)
			}
		})
	}
	assert.Equal(t, []string{"package " + module + "/sample: removed"}, goAPIBreaks(readGoAPI(t, dir), nil))
}

// compile type-checks declarations as a package of the module.
func compile(t *testing.T, declarations string) *types.Package {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "sample.go", "package sample; "+declarations, 0)
	require.NoError(t, err)
	compiled, err := new(types.Config).Check(module+"/sample", files, []*ast.File{file}, nil)
	require.NoError(t, err)
	return compiled
}

// goAPIBreaks lists the changes that could stop a program written against released
// from compiling.
func goAPIBreaks(released, current []*types.Package) (breaks []string) {
	report := apidiff.ModuleChanges(&apidiff.Module{Path: module, Packages: released}, &apidiff.Module{Path: module, Packages: current})
	for _, change := range report.Changes {
		if !change.Compatible {
			breaks = append(breaks, change.Message)
		}
	}
	return breaks
}

// publicPackages loads the packages that another module can import.
func publicPackages(t *testing.T) (public []*types.Package) {
	// Listing first spares compiling the commands and the test rigs.
	listed, err := packages.Load(&packages.Config{Mode: packages.NeedName | packages.NeedFiles}, module+"/...")
	require.NoError(t, err)
	var paths []string
	for _, p := range listed {
		isInternal := slices.Contains(strings.Split(p.PkgPath, "/"), "internal")
		if isInternal || p.Name == "main" || len(p.GoFiles) == 0 {
			continue
		}
		paths = append(paths, p.PkgPath)
		// go test caches a pass until something that this process opened changes.
		_, err := os.ReadDir(p.Dir)
		require.NoError(t, err)
	}

	loaded, err := packages.Load(&packages.Config{Mode: packages.NeedName | packages.NeedTypes}, paths...)
	require.NoError(t, err)
	for _, p := range loaded {
		require.Empty(t, p.Errors)
		public = append(public, p.Types)
	}
	return public
}

func writeGoAPI(t *testing.T, dir string, public []*types.Package) {
	var data bytes.Buffer
	archive := zip.NewWriter(&data)
	for _, p := range public {
		entry, err := archive.Create(p.Path() + exportSuffix)
		require.NoError(t, err)
		// An empty file set leaves out positions, and with them this machine's paths.
		require.NoError(t, gcexportdata.Write(entry, token.NewFileSet(), p))
	}
	require.NoError(t, archive.Close())
	require.NoError(t, os.WriteFile(filepath.Join(dir, goAPIFile), data.Bytes(), 0o666))
}

func readGoAPI(t *testing.T, dir string) (public []*types.Package) {
	archive, err := zip.OpenReader(filepath.Join(dir, goAPIFile))
	require.NoError(t, err)
	defer archive.Close()
	for _, entry := range archive.File {
		data, err := fs.ReadFile(archive, entry.Name)
		require.NoError(t, err)
		path := strings.TrimSuffix(entry.Name, exportSuffix)
		sources := token.NewFileSet()
		p, err := gcexportdata.Read(bytes.NewReader(data), sources, map[string]*types.Package{}, path)
		require.NoError(t, err)
		for source := range sources.Iterate {
			require.Empty(t, source.Name(), "%s holds a path of the machine that recorded it", entry.Name)
		}
		public = append(public, p)
	}
	require.NotEmpty(t, public)
	return public
}
