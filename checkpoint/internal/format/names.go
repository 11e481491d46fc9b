package format

import (
	"fmt"
	"path"
	"strconv"
	"strings"

	"github.com/google/uuid"
)

// The fixed names under a root. docs/reference/format.md says what lies under each.
const (
	CheckpointPrefix = "ckpt-"
	ManifestFile     = "manifest.json"
	RecordFile       = "record.json"
	IdentityDir      = ".ckpt/root"
	CacheNotesDir    = ".ckpt/caches"
	MemoryNotesDir   = ".ckpt/memory"
	RemovalsDir      = ".ckpt/removed"
	ClaimsDir        = ".ckpt/claims"
	StagesDir        = ".ckpt/stages"
	MarksDir         = ".ckpt/marks"
	AnnotationsDir   = ".ckpt/annotations"
	LaunchesDir      = ".ckpt/launches"
	RoundsDir        = ".ckpt/rounds"
	// Trash lies in the root itself, since a full disk has no room for a new folder.
	TrashPrefix = ".ckpt-trash-"
)

// MaxNumber is above every number, size and offset that can be stored.
const MaxNumber = 1 << 53

// Number spells a checkpoint's number as it appears in names.
func Number(n int64) string { return fmt.Sprintf("%08d", n) }

// ParseNumber accepts only what Number writes, so that other programs' folders are
// not taken for ours.
func ParseNumber(text string) (int64, bool) {
	n, err := strconv.ParseInt(text, 10, 64)
	return n, err == nil && n > 0 && n < MaxNumber && Number(n) == text
}

// CutNumber splits a name of the form NUMBER or NUMBER.REST.
func CutNumber(name string) (n int64, rest string, ok bool) {
	text, rest, _ := strings.Cut(name, ".")
	n, ok = ParseNumber(text)
	return n, rest, ok
}

// IsReserved reports whether ckpt itself uses this name in a root.
func IsReserved(name string) bool {
	name = strings.ToLower(name) // some disks ignore case
	text, hasPrefix := strings.CutPrefix(name, CheckpointPrefix)
	_, isNumber := ParseNumber(text)
	return hasPrefix && isNumber || name == path.Dir(ClaimsDir) || strings.HasPrefix(name, TrashPrefix)
}

// CheckpointDir is the folder of checkpoint n.
func CheckpointDir(n int64) string { return CheckpointPrefix + Number(n) }

// ManifestPath is the manifest, or the tombstone, of number n.
func ManifestPath(n int64) string { return path.Join(CheckpointDir(n), ManifestFile) }

// ClaimDir is the folder whose record says who owns number n.
func ClaimDir(n int64) string { return path.Join(ClaimsDir, Number(n)) }

// RankDir is the name of one rank's subfolder.
func RankDir(rank int) string { return fmt.Sprintf("rank-%05d", rank) }

// StageDir holds work in progress for number n. It is swept once a higher number is claimed.
func StageDir(n int64, id string) string { return path.Join(StagesDir, Number(n)+"."+id) }

// NewStageDir is a StageDir that nobody else uses.
func NewStageDir(n int64) string { return StageDir(n, uuid.NewString()) }

// MarkPath is the empty file that says what of checkpoint n.
func MarkPath(n int64, what string) string { return path.Join(MarksDir, Number(n)+"."+what) }
