package compat

import (
	"flag"
	"fmt"
	"go/types"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/tools/go/packages"
)

var record = flag.Bool("record", false, "add new exported names to testdata/api.txt, and write missing golden stores")

const (
	module  = "github.com/ckpt/ckpt/"
	apiFile = "testdata/api.txt"
)

// Each line of api.txt is a promise. -record adds lines and never removes one.
func TestExportedAPIOnlyGrows(t *testing.T) {
	data, err := os.ReadFile(apiFile)
	require.NoError(t, err)
	promised, current := strings.FieldsFunc(string(data), func(r rune) bool { return r == '\n' }), append(exportedAPI(t), rpcAPI(t)...)
	for _, line := range promised {
		assert.True(t, slices.Contains(current, line), "incompatible change: %s", line)
	}
	if *record && !t.Failed() {
		require.NoError(t, os.WriteFile(apiFile, []byte(strings.Join(current, "\n")+"\n"), 0o666))
		return
	}
	for _, line := range current {
		assert.True(t, slices.Contains(promised, line), "new, and promised for good once recorded with -record: %s", line)
	}
}

func exportedAPI(t *testing.T) (lines []string) {
	var patterns []string
	for _, dir := range []string{"checkpoint", "fs", "gpu", "ps", "role", "tensor", "trainstatus"} {
		patterns = append(patterns, module+dir+"/...")
	}
	loaded, err := packages.Load(&packages.Config{Mode: packages.NeedName | packages.NeedTypes}, patterns...)
	require.NoError(t, err)
	for _, p := range loaded {
		require.Empty(t, p.Errors)
		if strings.Contains(p.PkgPath, "/internal") || p.Name == "main" {
			continue
		}
		for _, name := range p.Types.Scope().Names() {
			if object := p.Types.Scope().Lookup(name); object.Exported() {
				for _, fact := range describe(object) {
					lines = append(lines, strings.TrimPrefix(p.PkgPath, module)+"."+name+fact)
				}
			}
		}
	}
	slices.Sort(lines)
	return lines
}

func describe(object types.Object) []string {
	switch object := object.(type) {
	case *types.Const:
		return []string{fmt.Sprintf(" const %s = %s", spell(object.Type()), object.Val().ExactString())}
	case *types.TypeName:
		return describeType(object.Type())
	}
	return []string{" " + spell(object.Type())}
}

func describeType(t types.Type) (facts []string) {
	if structure, ok := t.Underlying().(*types.Struct); ok {
		facts = append(facts, " struct")
		for field := range structure.Fields() {
			if field.Exported() {
				facts = append(facts, "."+field.Name()+" "+spell(field.Type()))
			}
		}
	} else {
		// An interface is one line, since a new method breaks its implementations.
		facts = append(facts, " type "+spell(t.Underlying()))
	}
	onValue := types.NewMethodSet(t)
	for method := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		if m := method.Obj(); m.Exported() {
			facts = append(facts, "."+m.Name()+" "+spell(m.Type()))
			if onValue.Lookup(m.Pkg(), m.Name()) != nil {
				facts = append(facts, "."+m.Name()+" on values")
			}
		}
	}
	return facts
}

// spell leaves out the names of a function's parameters, which callers cannot see.
func spell(t types.Type) string {
	signature, ok := t.(*types.Signature)
	if !ok {
		return types.TypeString(t, (*types.Package).Name)
	}
	list := func(tuple *types.Tuple) string {
		var spelled []string
		for v := range tuple.Variables() {
			spelled = append(spelled, spell(v.Type()))
		}
		return strings.Join(spelled, ", ")
	}
	text := "func"
	for parameter := range signature.TypeParams().TypeParams() {
		text += "[" + spell(parameter.Constraint()) + "]"
	}
	if text += "(" + list(signature.Params()); signature.Variadic() {
		text += "..."
	}
	return text + ") (" + list(signature.Results()) + ")"
}
