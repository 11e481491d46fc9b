package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

var (
	codeSpan     = regexp.MustCompile("`[^`\n]+`")
	exportedWord = regexp.MustCompile(`\b[A-Z]\w*`)
)

// methodsOfStandardInterfaces need no page of ours.
var methodsOfStandardInterfaces = []string{"Error", "Unwrap", "Is", "String", "MarshalJSON", "UnmarshalJSON", "MarshalText", "UnmarshalText"}

func TestDocsNameEveryExport(t *testing.T) {
	documented := slices.Clone(methodsOfStandardInterfaces)
	eachPage(t, checkout, func(_ *testing.T, page, text string) {
		if page == "README.md" || strings.HasPrefix(page, "docs/guides/") || strings.HasPrefix(page, "docs/reference/") {
			code := slices.Concat(testenv.CodeBlock.FindAllString(text, -1), codeSpan.FindAllString(withoutCode(text), -1))
			documented = append(documented, exportedWord.FindAllString(strings.Join(code, " "), -1)...)
		}
	})
	require.NoError(t, filepath.WalkDir(checkout, func(name string, entry fs.DirEntry, err error) error {
		if err == nil && name != checkout && entry.IsDir() && (entry.Name() == "internal" || entry.Name() == "testdata" || entry.Name()[0] == '.') {
			return fs.SkipDir
		}
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.SkipObjectResolution)
		if err == nil && file.Name.Name != "main" {
			missing := slices.DeleteFunc(exportsOf(file), func(export string) bool { return slices.Contains(documented, export) })
			assert.Empty(t, missing, "hide these names of %s, or document them for users", name)
		}
		return err
	}))
}

// exportsOf returns the exported functions, types, methods, constants and variables.
func exportsOf(file *ast.File) (names []string) {
	ast.FileExports(file)
	ast.Inspect(file, func(node ast.Node) bool {
		switch node := node.(type) {
		case *ast.FuncDecl:
			if node.Recv == nil || isOfExportedType(node.Recv) {
				names = append(names, node.Name.Name)
			}
		case *ast.TypeSpec:
			names = append(names, node.Name.Name)
		case *ast.ValueSpec:
			for _, name := range node.Names {
				names = append(names, name.Name)
			}
		default:
			return true
		}
		return false
	})
	return slices.DeleteFunc(names, func(name string) bool { return !ast.IsExported(name) })
}

func isOfExportedType(receiver *ast.FieldList) bool {
	return ast.IsExported(strings.TrimPrefix(types.ExprString(receiver.List[0].Type), "*"))
}
