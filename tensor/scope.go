package tensor

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// A Scope holds named variables. Persistable ones, such as weights and optimizer
// state, always exist and are exactly what a checkpoint holds. Temporary ones exist
// only while [Scope.Run] needs them.
//
// The zero Scope is empty and ready. It is not safe for concurrent use.
type Scope struct {
	// InPlace loads without a staging copy. Names and shapes are still checked
	// first, but a load that then fails leaves the variables partly overwritten.
	InPlace bool
	// AllowExtra lets a load pass over stored tensors that are not variables here.
	AllowExtra bool

	variables    map[string]*variable
	persistables []*variable
	// spare is the frozen copy of the last asynchronous save, kept for the next.
	spare atomic.Pointer[buffer]
}

type variable struct {
	name  string
	dtype DType
	shape []int64
	value *Tensor // nil for a temporary that is not alive
	shard *Shard
	role  health.Role
	// siblings are the later shards of the same name. Only the first has them.
	siblings []*variable

	temporary bool
}

// A Shard places a tensor within a larger one that is spread over ranks.
type Shard struct {
	// Whole is the larger tensor's shape, and Offset where in it this one starts.
	Whole  []int64 `json:"whole"`
	Offset []int64 `json:"offset"`
}

// Add makes t a persistable variable that has the same value on every rank. Just one
// of them saves it.
//
// Whole tensors are dealt among the ranks by size, so a save fails unless all ranks have the
// same ones.
func (s *Scope) Add(name string, t *Tensor) error {
	return s.add(&variable{name: name, dtype: t.dtype, shape: t.shape, value: t})
}

// AddShard makes t this rank's piece of a persistable variable. A load may cut the
// whole into other pieces than the save did. A rank that has several pieces, such as one
// for each of its devices, adds each under the same name. Get then returns the first.
//
// A save fails unless the pieces cover the whole, and overlap only as replicas with the same
// bytes. A load reads the 1 MiB chunks that hold this rank's pieces.
func (s *Scope) AddShard(name string, t *Tensor, shard Shard) error {
	shard = Shard{slices.Clone(shard.Whole), slices.Clone(shard.Offset)}
	if err := shard.check(t.dtype, t.shape); err != nil {
		return fmt.Errorf("variable %q: %w", name, err)
	}
	v := &variable{name: name, dtype: t.dtype, shape: t.shape, value: t, shard: &shard}
	if first := s.variables[name]; first != nil && first.shard != nil {
		return s.addSibling(first, v)
	}
	return s.add(v)
}

func (s *Scope) addSibling(first, v *variable) error {
	if v.dtype != first.dtype || !slices.Equal(v.shard.Whole, first.shard.Whole) {
		return fmt.Errorf("variable %q exists already, as %s %v", v.name, first.dtype, first.shard.Whole)
	}
	isSameBox := func(other *variable) bool {
		return slices.Equal(other.shard.Offset, v.shard.Offset) && slices.Equal(other.shape, v.shape)
	}
	if isSameBox(first) || slices.ContainsFunc(first.siblings, isSameBox) {
		return fmt.Errorf("variable %q exists already, with a shard at offset %v", v.name, v.shard.Offset)
	}
	v.role = first.role
	first.siblings, s.persistables = append(first.siblings, v), append(s.persistables, v)
	return nil
}

func (s Shard) check(dtype DType, shape []int64) error {
	if _, err := safetensors.SizeOf(string(dtype), s.Whole); err != nil {
		return err
	}
	if safetensors.Bits(string(dtype))%8 != 0 {
		return fmt.Errorf("packed %s elements cannot be sharded", dtype)
	}
	fits := len(s.Whole) == len(shape) && len(s.Offset) == len(shape)
	for i := 0; fits && i < len(shape); i++ {
		fits = shape[i] >= 0 && s.Offset[i] >= 0 && s.Offset[i] <= s.Whole[i]-shape[i]
	}
	if !fits {
		return fmt.Errorf("shape %v at offset %v does not fit in %v", shape, s.Offset, s.Whole)
	}
	return nil
}

// AddTemporary declares a variable that is never saved.
func (s *Scope) AddTemporary(name string, dtype DType, shape ...int64) error {
	if _, err := safetensors.SizeOf(string(dtype), shape); err != nil {
		return fmt.Errorf("variable %q: %w", name, err)
	}
	return s.add(&variable{name: name, dtype: dtype, shape: slices.Clone(shape), temporary: true})
}

func (s *Scope) add(v *variable) error {
	if err := safetensors.CheckName(v.name); err != nil {
		return err
	}
	if s.variables[v.name] != nil {
		return fmt.Errorf("variable %q exists already", v.name)
	}
	if s.variables == nil {
		s.variables = map[string]*variable{}
	}
	s.variables[v.name] = v
	if !v.temporary {
		s.persistables = append(s.persistables, v)
	}
	return nil
}

// SetRole says what a variable is for, so that a save can judge values in it that are not
// finite. The default is health.Model.
func (s *Scope) SetRole(name string, role health.Role) error {
	if s.variables[name] == nil {
		return fmt.Errorf("unknown variable %q", name)
	}
	s.variables[name].role = role
	for _, sibling := range s.variables[name].siblings {
		sibling.role = role
	}
	return nil
}

// Get returns a variable's tensor, or nil if it is unknown or not alive.
func (s *Scope) Get(name string) *Tensor {
	if v := s.variables[name]; v != nil {
		return v.value
	}
	return nil
}

// Alive returns the sorted names of the variables that hold a tensor now.
func (s *Scope) Alive() []string {
	var names []string
	for name, v := range s.variables {
		if v.value != nil {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// An Op is one step of a program.
type Op struct {
	// Uses names every variable that Run reads or writes.
	Uses []string
	// Run gets their tensors, in the same order.
	Run func(tensors []*Tensor) error
}

// Run runs the ops in order. A temporary that is not alive is made, as zeros, just
// before its first use. It is freed right after its last use, or when an op fails,
// unless keep names it.
//
// A kept temporary has its old values in the next Run. A failed op stops the run, and does not
// undo earlier ops. A name that the Scope lacks is an error before any op runs.
func (s *Scope) Run(program []Op, keep ...string) error {
	lastUse := map[string]int{}
	for i, op := range program {
		for _, name := range op.Uses {
			lastUse[name] = i
		}
	}
	for _, name := range keep {
		lastUse[name] = len(program)
	}
	for name := range lastUse {
		if s.variables[name] == nil {
			return fmt.Errorf("unknown variable %q", name)
		}
	}
	free := func(name string) {
		if v := s.variables[name]; v.temporary && lastUse[name] < len(program) {
			v.value = nil
		}
	}
	for i, op := range program {
		tensors := make([]*Tensor, len(op.Uses))
		for j, name := range op.Uses {
			v := s.variables[name]
			if v.value == nil {
				v.value = New(v.dtype, v.shape...)
			}
			tensors[j] = v.value
		}
		if err := op.Run(tensors); err != nil {
			for name := range lastUse {
				free(name)
			}
			return fmt.Errorf("op %d: %w", i, err)
		}
		for _, name := range op.Uses {
			if lastUse[name] == i {
				free(name)
			}
		}
	}
	return nil
}
