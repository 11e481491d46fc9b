package role

import (
	"fmt"
	"net"
	"strconv"
	"strings"
	"unicode"
)

// An env reads variables and keeps the first error, so that callers can read
// several and check once.
type env struct {
	getenv func(string) string
	err    error
}

// A number remembers the variable or flag it came from, for error messages.
// The zero number is unset.
type number struct {
	value  int
	source string
}

func (n number) isSet() bool    { return n.source != "" }
func (n number) String() string { return fmt.Sprintf("%s=%d", n.source, n.value) }

func (e *env) failf(format string, args ...any) {
	if e.err == nil {
		e.err = fmt.Errorf(format, args...)
	}
}

// text drops surrounding space, and the quotes that env files leave in.
func (e *env) text(name string) string {
	return strings.TrimFunc(e.getenv(name), func(r rune) bool {
		return unicode.IsSpace(r) || r == '"' || r == '\''
	})
}

func (e *env) has(name string) bool { return e.text(name) != "" }

// require fails if any of names is unset. who is what needs them.
func (e *env) require(who string, names ...string) {
	for _, name := range names {
		if len(e.list(name)) == 0 {
			e.failf("%s is not set, and %s needs it", name, who)
		}
	}
}

func (e *env) number(name string) number {
	if !e.has(name) {
		return number{}
	}
	return number{e.parseNumber(name, strings.TrimRight(e.text(name), ", ")), name}
}

func (e *env) numbers(name string) []int {
	var values []int
	for _, item := range e.list(name) {
		values = append(values, e.parseNumber(name, item))
	}
	return values
}

func (e *env) parseNumber(name, text string) int {
	value, err := strconv.ParseInt(text, 10, 32)
	if err != nil || value < 0 {
		e.failf("%s: %q is not a whole number from 0 to 2147483647", name, text)
		return 0
	}
	return int(value)
}

// list splits at commas, semicolons and spaces, and accepts a Python list or
// tuple.
func (e *env) list(name string) []string {
	text := e.text(name)
	// An IPv6 endpoint also starts with a bracket, but ends with its port.
	if n := len(text); n >= 2 && (text[0] == '[' && text[n-1] == ']' || text[0] == '(' && text[n-1] == ')') {
		text = text[1 : n-1]
	}
	return strings.FieldsFunc(text, func(r rune) bool {
		return unicode.IsSpace(r) || strings.ContainsRune(`,;"'`, r)
	})
}

// endpoints returns a list of distinct endpoints, each in one spelling.
func (e *env) endpoints(name string) []string {
	var endpoints []string
	seen := map[string]bool{}
	for _, item := range e.list(name) {
		endpoint := e.parseEndpoint(name, item)
		if seen[endpoint] {
			e.failf("%s lists %q twice", name, endpoint)
		}
		seen[endpoint] = true
		endpoints = append(endpoints, endpoint)
	}
	return endpoints
}

func (e *env) parseEndpoint(name, text string) string {
	host, portText, splitErr := net.SplitHostPort(text)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if splitErr != nil || portErr != nil || host == "" {
		e.failf("%s: %q is not host:port", name, text)
	}
	return net.JoinHostPort(strings.ToLower(host), strconv.FormatUint(port, 10))
}
