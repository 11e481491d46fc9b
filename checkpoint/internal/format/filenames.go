package format

import (
	"fmt"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/zeebo/xxh3"

	"github.com/ckpt/ckpt/fs"
)

// No escaped name holds '%' before a lower-case letter, so these collide with none.
const (
	PackedSuffix = "%packed"
	longNamesDir = "%long"
)

var partName = regexp.MustCompile(`^[A-Za-z0-9_-][A-Za-z0-9_.-]{0,99}$`)

// IsPartName reports whether a part may have this name.
func IsPartName(name string) bool {
	return partName.MatchString(name) && !strings.EqualFold(name, ManifestFile)
}

// IsBelowRoot reports whether name is a clean relative path other than ".".
func IsBelowRoot(name string) bool { return name != "." && fs.CheckName(name) == nil }

// CheckFileNames refuses names that could not all be made in one folder.
func CheckFileNames(names []string) error {
	files := make(map[string]bool, len(names))
	for _, name := range names {
		if !IsBelowRoot(name) || len(name) > 4096 {
			return fmt.Errorf("file name %.200q is not a clean relative path of up to 4096 bytes", name)
		}
		if files[name] {
			return fmt.Errorf("file name %q is used twice", name)
		}
		files[name] = true
	}
	for _, name := range names {
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			if files[dir] {
				return fmt.Errorf("%q is both a file and a folder", dir)
			}
		}
	}
	return nil
}

// An EscapedName is a file name that survives JSON whatever its bytes.
type EscapedName string

// MarshalText implements [encoding.TextMarshaler].
func (n EscapedName) MarshalText() ([]byte, error) { return []byte(EscapeName(string(n))), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (n *EscapedName) UnmarshalText(text []byte) error {
	name, err := url.PathUnescape(string(text))
	*n = EscapedName(name)
	return err
}

// EscapeName percent-encodes what some store forbids or mangles, and keeps slashes.
func EscapeName(name string) string {
	var out strings.Builder
	for i := 0; i < len(name); {
		r, size := utf8.DecodeRuneInString(name[i:])
		startsElement := i == 0 || name[i-1] == '/'
		endsElement := i+size == len(name) || name[i+size] == '/'
		plain := unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune("/_-=,@()", r) ||
			r == ' ' && !startsElement && !endsElement ||
			r == '.' && !startsElement && !endsElement
		// gocloud reads "__0x" as the start of an escape of its own.
		if plain && !strings.HasPrefix(name[i:], "__0x") {
			out.WriteRune(r)
		} else {
			for _, b := range []byte(name[i : i+size]) {
				fmt.Fprintf(&out, "%%%02X", b)
			}
		}
		i += size
	}
	return out.String()
}

// StoredPath places a file within its checkpoint. A name too long for some store
// is replaced by its hash; the manifest keeps the original.
func StoredPath(part string, rank, worldSize int, name string) string {
	escaped := EscapeName(name)
	tooLong := func(element string) bool { return len(element) > 240 }
	if len(escaped) > 640 || slices.ContainsFunc(strings.Split(escaped, "/"), tooLong) {
		escaped = fmt.Sprintf("%s/%x", longNamesDir, xxh3.HashString128(name).Bytes())
	}
	if worldSize > 1 {
		return path.Join(part, RankDir(rank), escaped)
	}
	return path.Join(part, escaped)
}
