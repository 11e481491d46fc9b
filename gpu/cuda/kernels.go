package cuda

import (
	_ "embed"

	"github.com/ckpt/ckpt/gpu/cuda/internal/driver"
	"github.com/ckpt/ckpt/internal/rowrule"
)

//go:generate go run ./internal/ptxgen "$CKPT_TEST_CUDA" kernels.cu kernels.ptx
//go:embed kernels.ptx
var ptx string

// Sizes and layouts that kernels.cu fixes.
const (
	bucketBytes = 16
	noneByte    = 0xff // every byte of NONE, and of the absence of a fault
)

type kernelSlot struct {
	keys, values        driver.Pointer
	count, first, width uint32
	id                  float32
}

type kernelRule struct {
	learningRate, initialG2Sum, initialRange, minBound, maxBound float32
}

type kernelModel struct {
	seed                                   uint64
	dim                                    uint32
	nonClickCoeff, clickCoeff, createAfter float32
	weight, embedding                      kernelRule
	dividesByShow                          uint32
}

func newKernelModel(c rowrule.CTR) kernelModel {
	rule := func(r rowrule.Rule) kernelRule {
		return kernelRule{r.LearningRate, r.InitialG2Sum, r.InitialRange, r.MinBound, r.MaxBound}
	}
	model := kernelModel{c.Seed, uint32(c.Dim), c.NonClickCoeff, c.ClickCoeff, c.EmbeddingThreshold, rule(c.Weight), rule(c.Embedding), 0}
	if c.ShowScale {
		model.dividesByShow = 1
	}
	return model
}

// grid covers items in each of slots, with no more blocks for a slot than fill
// the device. Kernels loop over the rest.
func (s *shard) grid(items, slots int) driver.Grid {
	const threads, blocksPerMultiprocessor = 256, 8
	blocks := min((items+threads-1)/threads, s.Multiprocessors*blocksPerMultiprocessor)
	return driver.Grid{X: max(blocks, 1), Y: slots, Threads: threads}
}
