package checkpoint

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/google/uuid"
	"github.com/zeebo/xxh3"
)

// docs/reference/format.md describes what lies under each of these names.
const (
	checkpointPrefix = "ckpt-"
	manifestFile     = "manifest.json"
	recordFile       = "record.json"
	claimsDir        = ".ckpt/claims"
	stagesDir        = ".ckpt/stages"
	marksDir         = ".ckpt/marks"
	launchesDir      = ".ckpt/launches"
	roundsDir        = ".ckpt/rounds"
	// Trash lies in the root itself, since a full disk has no room for a new folder.
	trashPrefix = ".ckpt-trash-"
	// No escaped name holds '%' before a lower-case letter, so these collide with none.
	packedSuffix = "%packed"
	longNamesDir = "%long"

	maxNumber = 1 << 53
)

var partName = regexp.MustCompile(`^[A-Za-z0-9_-][A-Za-z0-9_.-]{0,99}$`)

func isPartName(name string) bool {
	return partName.MatchString(name) && !strings.EqualFold(name, manifestFile)
}

func formatNumber(n int64) string { return fmt.Sprintf("%08d", n) }

// parseNumber accepts only what formatNumber writes, so that other programs'
// folders are not taken for ours.
func parseNumber(text string) (int64, bool) {
	n, err := strconv.ParseInt(text, 10, 64)
	return n, err == nil && n > 0 && n < maxNumber && formatNumber(n) == text
}

// leadingNumber parses the number that a bookkeeping name starts with.
func leadingNumber(name string) (n int64, rest string, ok bool) {
	text, rest, _ := strings.Cut(name, ".")
	n, ok = parseNumber(text)
	return n, rest, ok
}

func checkpointDir(n int64) string { return checkpointPrefix + formatNumber(n) }
func claimDir(n int64) string      { return path.Join(claimsDir, formatNumber(n)) }
func rankDir(rank int) string      { return fmt.Sprintf("rank-%05d", rank) }

func stageDir(n int64, id string) string   { return path.Join(stagesDir, formatNumber(n)+"."+id) }
func markFile(n int64, what string) string { return path.Join(marksDir, formatNumber(n)+"."+what) }

// scratchDir is a private folder that is swept once a higher number is claimed.
func scratchDir(n int64) string { return stageDir(n, uuid.NewString()) }

// escapeName percent-encodes what some store forbids or mangles, and keeps slashes.
func escapeName(name string) string {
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

// storedPath places a file within its checkpoint. A name too long for some store
// is replaced by its hash; the manifest keeps the original.
func storedPath(part string, rank, worldSize int, name string) string {
	escaped := escapeName(name)
	tooLong := func(element string) bool { return len(element) > 240 }
	if len(escaped) > 640 || slices.ContainsFunc(strings.Split(escaped, "/"), tooLong) {
		escaped = fmt.Sprintf("%s/%x", longNamesDir, xxh3.HashString128(name).Bytes())
	}
	if worldSize > 1 {
		return path.Join(part, rankDir(rank), escaped)
	}
	return path.Join(part, escaped)
}
