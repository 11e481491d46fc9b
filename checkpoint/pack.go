package checkpoint

import (
	"io"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/internal/codec"
	"github.com/ckpt/ckpt/internal/mem"
)

// A chunkIndex finds a stored chunk by its checksum.
type chunkIndex map[[checksumSize]byte]storedChunk

type storedChunk struct {
	object objectRef
	piece  piece
}

func indexChunks(m *manifest) chunkIndex {
	index := chunkIndex{}
	for _, file := range m.files() {
		content := file.content()
		for chunk := range int64(len(content.Checksums) / checksumSize) {
			object, piece := file.locate(m.UUID, chunk)
			index[content.checksum(chunk)] = storedChunk{object, piece}
		}
	}
	return index
}

// A packer cuts a file into chunks, leaves out the known ones and compresses the
// rest, a block's worth at a time.
type packer struct {
	out      *digester
	compress bool
	known    chunkIndex
	gathered []byte
	scratch  []byte
	packing  packing
}

// pack sends what write produces to out, and returns how to get it back.
func pack(out *digester, compress bool, known chunkIndex, write func(io.Writer) error) (*packing, error) {
	p := &packer{out: out, compress: compress, known: known, gathered: mem.GetBlock()[:0], scratch: mem.GetBlock()}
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
			if p.gathered = append(p.gathered, block...); len(p.gathered) < mem.BlockSize {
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

func (p *packer) packBlock(block []byte) error {
	chunkSize := int(p.out.chunkSize)
	chunks := slices.Collect(slices.Chunk(block, chunkSize))
	sums := make([][checksumSize]byte, len(chunks))
	var workers sync.WaitGroup
	for i, chunk := range chunks {
		workers.Go(func() {
			sums[i] = checksumOf(chunk)
			if _, found := p.known[sums[i]]; found || !p.compress {
				return
			}
			if encoded := codec.Encode(p.scratch[i*chunkSize:][:0:chunkSize], chunk); encoded != nil {
				chunks[i] = encoded
			}
		})
	}
	workers.Wait()

	p.packing.Size += int64(len(block))
	for i, chunk := range chunks {
		p.packing.Checksums = append(p.packing.Checksums, sums[i][:]...)
		if stored, found := p.known[sums[i]]; found {
			p.packing.Pieces = append(p.packing.Pieces, piece{p.sourceIndex(stored.object), stored.piece.offset, stored.piece.length})
			continue
		}
		p.packing.Pieces = append(p.packing.Pieces, piece{0, p.out.digest.Size, int64(len(chunk))})
		if _, err := p.out.Write(chunk); err != nil {
			return err
		}
	}
	return nil
}

func (p *packer) sourceIndex(object objectRef) int {
	if !slices.Contains(p.packing.Sources, object) {
		p.packing.Sources = append(p.packing.Sources, object)
	}
	return 1 + slices.Index(p.packing.Sources, object)
}
