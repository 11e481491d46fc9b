package serve

import (
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/ckpt/ckpt/ps"
)

var (
	unknownKey = regexp.MustCompile(`^(line \d+): field (.*) not found in type (\S+)$`)
	wrongValue = regexp.MustCompile("^(line \\d+): cannot unmarshal (\\S+) (`.*`) into (\\S+)$")
)

// sections are the mappings of the file that have fixed keys.
var sections = []reflect.Type{
	reflect.TypeFor[Config](), reflect.TypeFor[tlsFiles](),
	reflect.TypeFor[ps.DenseConfig](), reflect.TypeFor[sparseTable](), reflect.TypeFor[ps.Rule](),
}

// wantedFor says what to write for a Go type.
var wantedFor = map[string]string{
	"int":           "a whole number",
	"float32":       "a number",
	"bool":          "true or false",
	"time.Duration": "a time with its unit, such as 30s",
	"[]string":      "a list, such as [a, b]",
	"serve.keep":    "keys with values, such as {last: 3}",
	"ps.Rule":       "keys with values, such as {kind: adam}",
}

// inFileTerms rewords the decoder's errors, which name Go types. It keeps those that it does not know.
func inFileTerms(err error) error {
	var mismatch *yaml.TypeError
	if !errors.As(err, &mismatch) {
		return err
	}
	var problems []error
	for _, problem := range mismatch.Errors {
		problems = append(problems, errors.New(reword(problem)))
	}
	return errors.Join(problems...)
}

func reword(problem string) string {
	match := wrongValue.FindStringSubmatch(problem)
	if match != nil && wantedFor[match[4]] != "" {
		line, tag, value, wanted := match[1], match[2], match[3], wantedFor[match[4]]
		if tag == "!!str" {
			value = "the text " + value
		}
		return fmt.Sprintf("%s: found %s, want %s", line, value, wanted)
	}
	match = unknownKey.FindStringSubmatch(problem)
	if match == nil {
		return problem
	}
	line, key, typeName := match[1], match[2], match[3]
	for _, section := range sections {
		if section.String() != typeName {
			continue
		}
		if section == reflect.TypeFor[sparseTable]() && slices.Contains(keysOf(reflect.TypeFor[ps.Rule]()), key) {
			return fmt.Sprintf("%s: %q belongs under the table's weight or embedding, as in embedding: {%s: ...}", line, key, key)
		}
		return fmt.Sprintf("%s: unknown key %q; the keys here are %s", line, key, strings.Join(keysOf(section), ", "))
	}
	return problem
}

func keysOf(section reflect.Type) (keys []string) {
	for _, field := range reflect.VisibleFields(section) {
		key, _, _ := strings.Cut(field.Tag.Get("yaml"), ",")
		if key != "" && key != "-" {
			keys = append(keys, key)
		}
	}
	return keys
}
