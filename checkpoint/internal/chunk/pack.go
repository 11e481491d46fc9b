package chunk

import (
	"io"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/internal/codec"
	"github.com/ckpt/ckpt/internal/mem"
)

// An Index finds a stored chunk by its checksum.
type Index map[format.Checksum]storedChunk

type storedChunk struct {
	object format.Object
	piece  format.Piece
}

// NewIndex lists the chunks of m's files.
func NewIndex(m *format.Manifest) Index {
	index := Index{}
	for _, file := range m.Files() {
		content := file.Content()
		for chunk := range content.Chunks() {
			object, piece := file.Locate(m.UUID, chunk)
			index[content.Checksum(chunk)] = storedChunk{object, piece}
		}
	}
	return index
}

// A packer cuts a file into chunks, leaves out the known ones and compresses the
// rest, a block's worth at a time.
type packer struct {
	out      *digester
	scanner  io.Writer
	compress bool
	known    Index
	gathered []byte
	scratch  []byte
	packing  format.Packing
}

// pack sends what write produces to out, and returns how to get it back.
func pack(out *digester, scanner io.Writer, compress bool, known Index, write func(io.Writer) error) (*format.Packing, error) {
	p := &packer{out: out, scanner: scanner, compress: compress, known: known, gathered: mem.GetBlock()[:0], scratch: mem.GetBlock()}
	defer mem.PutBlock(p.gathered)
	defer mem.PutBlock(p.scratch)
	if err := write(p); err != nil {
		return nil, err
	}
	err := p.packBlock(p.gathered)
	packing := p.packing
	return &packing, err
}

func (p *packer) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		n := min(len(rest), mem.BlockSize-len(p.gathered))
		block := rest[:n]
		rest = rest[n:]
		if n < mem.BlockSize {
			p.gathered = append(p.gathered, block...)
			if len(p.gathered) < mem.BlockSize {
				break
			}
			block, p.gathered = p.gathered, p.gathered[:0]
		}
		if err := p.packBlock(block); err != nil {
			return 0, err
		}
	}
	return len(data), nil
}

// encodeBlock returns a block's chunks as they would be stored, and their checksums.
func (p *packer) encodeBlock(block []byte) (chunks [][]byte, sums []format.Checksum) {
	chunkSize := int(p.out.chunkSize)
	chunks = slices.Collect(slices.Chunk(block, chunkSize))
	sums = make([]format.Checksum, len(chunks))
	var workers sync.WaitGroup
	for i, chunk := range chunks {
		workers.Go(func() {
			sums[i] = format.ChecksumOf(chunk)
			if _, found := p.known[sums[i]]; found || !p.compress {
				return
			}
			if encoded := codec.Encode(p.scratch[i*chunkSize:][:0:chunkSize], chunk); encoded != nil {
				chunks[i] = encoded
			}
		})
	}
	_, _ = p.scanner.Write(block) // cannot fail
	workers.Wait()
	return chunks, sums
}

func (p *packer) packBlock(block []byte) error {
	chunks, sums := p.encodeBlock(block)
	p.packing.Size += int64(len(block))
	for i, chunk := range chunks {
		p.packing.Checksums = append(p.packing.Checksums, sums[i][:]...)
		if stored, found := p.known[sums[i]]; found {
			p.packing.Pieces = append(p.packing.Pieces, format.Piece{Source: p.sourceIndex(stored.object), Offset: stored.piece.Offset, Length: stored.piece.Length})
			continue
		}
		p.packing.Pieces = append(p.packing.Pieces, format.Piece{Offset: p.out.digest.Size, Length: int64(len(chunk))})
		if _, err := p.out.Write(chunk); err != nil {
			return err
		}
	}
	return nil
}

func (p *packer) sourceIndex(object format.Object) int {
	if !slices.Contains(p.packing.Sources, object) {
		p.packing.Sources = append(p.packing.Sources, object)
	}
	return 1 + slices.Index(p.packing.Sources, object)
}
