package format

import (
	"bytes"
	"fmt"
)

const (
	// MaxManifestBytes is the size of the largest manifest, and of the largest detail file.
	MaxManifestBytes  = 256 << 20
	maxManifestValues = 8 << 20

	// MaxInlineBytes is the most that the checksums and pieces of all ranks take up in a
	// manifest, beyond the first of each file. With more, they go to detail files.
	MaxInlineBytes = 8 << 20
)

// A Footprint is how much of a manifest's limits something uses.
type Footprint struct{ Bytes, Values int64 }

func footprintOf(encoded []byte) Footprint {
	return Footprint{int64(len(encoded)), int64(bytes.Count(encoded, []byte(",")))}
}

// Add returns the sum.
func (f Footprint) Add(other Footprint) Footprint {
	return Footprint{f.Bytes + other.Bytes, f.Values + other.Values}
}

func (f Footprint) check(what string) error {
	if f.Bytes > MaxManifestBytes || f.Values > maxManifestValues {
		return fmt.Errorf("%s exceeds the limit of %d MiB or %d values, with %d MiB and %d", what, MaxManifestBytes>>20, maxManifestValues, f.Bytes>>20, f.Values)
	}
	return nil
}

// CheckManifest refuses shares that no manifest could list. The error matches ErrUnfit.
func (f Footprint) CheckManifest() error { return Unfit(f.check("the list of all ranks' files")) }

// A Forecast is what is known of a share's record before its files are written.
type Forecast struct {
	// Listing is what the manifest holds in any case, and Chunks what a detail file can take from it.
	Listing, Chunks Footprint
}

// What each record takes in a manifest, beside the text in it.
var (
	shareFootprint  = Footprint{Bytes: 70, Values: 6}
	fileFootprint   = Footprint{Bytes: 125, Values: 6}
	packedFootprint = Footprint{Bytes: 90, Values: 4}
	sourceFootprint = Footprint{Bytes: 70, Values: 2}
	detailFootprint = Footprint{Bytes: 250, Values: 5}
)

const (
	checksumBytes = 22 // in base64
	pieceBytes    = 24
)

// ForecastShare goes by the expected size of each file. reuses means that it may take
// chunks from its namesake in an ancestor.
func ForecastShare(share *Share, sizes []int64, packs, reuses bool) (f Forecast) {
	f.Listing = shareFootprint.Add(detailFootprint).Add(footprintOf(share.Meta))
	f.Listing.Bytes += int64(len(share.Part) + len(share.Kind) + len(share.Shared))
	for i, file := range share.Files {
		f.Listing = f.Listing.Add(fileFootprint)
		f.Listing.Bytes += int64(len(EscapeName(string(file.Name))) + len(file.Path))
		f.Chunks = f.Chunks.Add(chunksFootprint(sizes[i], file.ChunkSize, packs))
		if packs {
			f.Listing = f.Listing.Add(packedFootprint)
		}
		if reuses {
			f.Listing = f.Listing.Add(sourceFootprint)
			f.Listing.Bytes += int64(len(file.Path))
		}
	}
	return f
}

// ChunksFootprint is a Forecast's Chunks for a share whose files have been written.
func (s *Share) ChunksFootprint() (f Footprint) {
	for _, file := range s.Files {
		f = f.Add(chunksFootprint(file.Content().Size, file.ChunkSize, file.Packed != nil))
	}
	return f
}

// chunksFootprint leaves out a file's first chunk, which takes no more room than its fingerprint.
func chunksFootprint(size, chunkSize int64, isPacked bool) Footprint {
	chunks := max(0, size-1) / chunkSize
	if isPacked {
		return Footprint{chunks * (2*checksumBytes + pieceBytes), chunks}
	}
	return Footprint{Bytes: chunks * checksumBytes}
}

// CheckDetail refuses a share that no detail file could describe. The error matches ErrUnfit.
func (f Forecast) CheckDetail(value []byte) error {
	return Unfit(f.Listing.Add(f.Chunks).Add(footprintOf(value)).check("one rank's list of files"))
}

// OverShare says which footprints take more than an equal share of so many bytes, if all together exceed them.
func OverShare(footprints []Footprint, allowed int64) []bool {
	var total int64
	for _, f := range footprints {
		total += f.Bytes
	}
	isOver := make([]bool, len(footprints))
	for i, f := range footprints {
		isOver[i] = total > allowed && f.Bytes > allowed/int64(len(footprints))
	}
	return isOver
}
