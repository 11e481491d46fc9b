// Package torchfile reads what torch.save writes, in the zip format and the older one, and
// the folders of torch.distributed.checkpoint (DCP).
//
// It runs no code from a file. Tensor data stays in the input until it is written out.
// docs/reference/guarantees.md states the limits on input.
package torchfile

import "github.com/ckpt/ckpt/cmd/ckpt/internal/pickle"

const (
	maxObjects = 2_000_000
	maxTensors = 500_000
	maxNesting = 32
	// maxSharing bounds how many times larger than a file its tensors are, beyond
	// expansionSlack. Only views that overlap or are expanded make them larger at all.
	maxSharing     = 16
	expansionSlack = 64 << 20
)

var (
	fileLimits = pickle.Options{Instructions: 8_000_000, String: 64 << 20, Text: 128 << 20}
	// DCP's metadata takes about 50 instructions for each piece of each tensor.
	metadataLimits = pickle.Options{Instructions: 100_000_000, String: 64 << 10, Text: 2 << 30}
)
