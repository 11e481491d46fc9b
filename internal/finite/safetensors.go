package finite

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/safetensors"
)

var (
	namesModel      = regexp.MustCompile(`(?i)model|optim|weight|^state_dict$`)
	namesStatistics = regexp.MustCompile(`running_mean$|running_var$`)
	namesOptimizer  = regexp.MustCompile(`(?i)optim`)
	namesWeight     = regexp.MustCompile(`(?i)(weight|bias|kernel|embed)[^.]*$|(^|\.)[wb]_?\d*$`)
)

// GuessRole goes by the name of what holds a tensor, such as a file, where nothing else tells.
func GuessRole(holder, tensor string) health.Role {
	switch {
	case !namesModel.MatchString(holder) || namesStatistics.MatchString(tensor):
		return health.Other
	case namesOptimizer.MatchString(holder) || namesWeight.MatchString(tensor):
		return health.Model
	}
	return health.Unsure
}

// IsSafetensors goes by a file's name.
func IsSafetensors(name string) bool { return strings.EqualFold(path.Ext(name), ".safetensors") }

// File returns a Scanner of a safetensors file that any program may have written. It finds nothing in another file.
func File(name string, size int64, exempt ...string) health.Scanner {
	if !IsSafetensors(name) {
		return Arrays()
	}
	return Safetensors(size, func(tensor string) (string, health.Role) {
		if slices.Contains(exempt, tensor) {
			return name + ": " + tensor, health.Masked
		}
		return name + ": " + tensor, GuessRole(path.Base(name), tensor)
	})
}

// Safetensors returns a Scanner that learns the tensors from the file's header. It finds nothing in an invalid file.
func Safetensors(size int64, describe func(tensor string) (name string, role health.Role)) health.Scanner {
	return &headerScanner{fileSize: size, describe: describe}
}

type headerScanner struct {
	fileSize int64
	describe func(string) (string, health.Role)
	// start gathers the file's bytes until tensors is set.
	start   []byte
	tensors health.Scanner
}

func (s *headerScanner) Write(data []byte) (int, error) {
	if s.tensors != nil {
		return s.tensors.Write(data)
	}
	const lengthSize = 8
	rest := s.gather(data, lengthSize)
	if len(s.start) < lengthSize {
		return len(data), nil
	}
	size, err := safetensors.HeaderSize(s.start, s.fileSize)
	rest = s.gather(rest, int(size))
	if err == nil && len(s.start) < int(size) {
		return len(data), nil
	}
	var arrays []Array
	if err == nil {
		arrays = s.listTensors()
	}
	s.start, s.tensors = nil, Arrays(arrays...)
	_, err = s.tensors.Write(rest)
	return len(data), err
}

// gather fills start up to size, and returns what is left of data.
func (s *headerScanner) gather(data []byte, size int) []byte {
	n := min(len(data), max(0, size-len(s.start)))
	s.start = append(s.start, data[:n]...)
	return data[n:]
}

// listTensors counts offsets from the end of the header.
func (s *headerScanner) listTensors() (arrays []Array) {
	entries, _ := safetensors.ParseHeader(s.start, s.fileSize)
	for _, e := range entries {
		name, role := s.describe(e.Name)
		arrays = append(arrays, Array{Name: name, DType: e.DType, Offset: e.Offset - int64(len(s.start)), Size: e.Size, Role: role})
	}
	return arrays
}

func (s *headerScanner) Findings() []health.Finding {
	if s.tensors == nil {
		return nil
	}
	return s.tensors.Findings()
}
