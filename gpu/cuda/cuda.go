// Package cuda is the back end of package gpu for NVIDIA GPUs of compute
// capability 7.5 or later, on Linux with a driver for CUDA 12.0 or later.
//
// It has not yet run on a GPU. Its tests run this code and the kernels on a CPU,
// behind a stand-in for the driver, where they match the host back end bit for bit.
//
// The kernels are embedded as PTX and the driver is loaded at run time, so
// building needs neither the CUDA toolkit nor cgo. A program that imports this
// package is dynamically linked to the C library.
package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/ckpt/ckpt/gpu/cuda/internal/driver"
	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
)

// Backend selects GPUs. Use it as the Backend of gpu.Options. With no driver or
// no such device, gpu.New fails: nothing falls back to the host.
//
// The driver needs its PTX compiler. Batches in host slices go through pinned memory, and need
// no peer access. If the driver fails in a batch, training stops, but EndPass and checkpoints
// work for as long as the driver can copy.
type Backend struct {
	// Devices lists the CUDA ordinals that keys are sharded over. The default is
	// device 0. A device listed twice holds two shards.
	Devices []int
	// MemoryLimit is the most bytes that a shard's rows and index may take, or 0
	// for all that is free.
	MemoryLimit int64
	// Library is the driver to load. The default is libcuda.so.1.
	Library string
}

// A cluster is the open devices of one cache.
type cluster struct {
	config      engine.Config
	memoryLimit int64
	shards      []*shard
	// staging holds batches that come as host slices. Kernels use it in place,
	// so each device moves only the rows it owns, and none needs peer access.
	staging []byte
	// broken is the driver error that interrupted a batch. Working space is then
	// in an unknown state, so rows may be read back but not trained.
	broken error
}

// A shard is a device, with the memory that outlives a pass.
type shard struct {
	*driver.Device
	number int
	// unreachable lists the devices whose memory this one cannot use.
	unreachable []int

	model, fault, slots driver.Pointer

	// Working space for batches of up to capacity keys: one allocation, from sums on.
	capacity            int
	sums, widths, rowAt driver.Pointer
}

// Open is called by gpu.New.
func (b Backend) Open(config engine.Config) (engine.Engine, error) {
	if b.MemoryLimit < 0 {
		return nil, fmt.Errorf("CUDA back end: MemoryLimit %d is negative", b.MemoryLimit)
	}
	cuda, err := driver.Load(cmp.Or(b.Library, driver.Library))
	if err != nil {
		return nil, fmt.Errorf("CUDA needs an NVIDIA GPU and its driver: %w", err)
	}
	ordinals := b.Devices
	if len(ordinals) == 0 {
		ordinals = []int{0}
	}
	count, err := cuda.Count()
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(ordinals, func(ordinal int) bool { return ordinal < 0 || ordinal >= count }); i >= 0 {
		return nil, fmt.Errorf("there is no CUDA device %d: the driver sees %d, numbered from 0", ordinals[i], count)
	}
	c := &cluster{config: config, memoryLimit: b.MemoryLimit}
	for _, ordinal := range ordinals {
		if err := c.addShard(cuda, ordinal); err != nil {
			return nil, errors.Join(fmt.Errorf("open CUDA device %d: %w", ordinal, err), c.Close())
		}
	}
	if err := c.connect(); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *cluster) addShard(cuda *driver.Driver, ordinal int) error {
	device, err := cuda.Open(ordinal)
	if err != nil {
		return err
	}
	s := &shard{Device: device, number: len(c.shards)}
	c.shards = append(c.shards, s)
	if err := s.LoadModule(ptx); err != nil {
		return fmt.Errorf("%w (the kernels need compute capability 7.5, and a CUDA 12.0 driver with its PTX compiler)", err)
	}
	return s.Do(func(op *driver.Op) {
		model := mem.Bytes([]kernelModel{newKernelModel(c.config.Rule)})
		s.model = op.Alloc(len(model))
		s.fault = op.Alloc(8)
		s.slots = op.Alloc(len(c.config.Slots) * int(unsafe.Sizeof(kernelSlot{})))
		op.Upload(s.model, model)
	})
}

// connect lets every device use the memory of every other that it can.
func (c *cluster) connect() error {
	for _, s := range c.shards {
		for _, peer := range c.shards {
			reached, err := s.Reach(peer.Device)
			if err != nil {
				return fmt.Errorf("connect CUDA device %d to %d: %w", s.Ordinal, peer.Ordinal, err)
			}
			if !reached {
				s.unreachable = append(s.unreachable, peer.Ordinal)
			}
		}
	}
	return nil
}

// each runs work on every device in turn. Launches are asynchronous, so the
// devices work at the same time until a later each waits for them.
func (c *cluster) each(work func(*shard, *driver.Op)) error {
	var errs []error
	for _, s := range c.shards {
		if err := s.Do(func(op *driver.Op) { work(s, op) }); err != nil {
			errs = append(errs, fmt.Errorf("CUDA device %d: %w", s.Ordinal, err))
		}
	}
	return errors.Join(errs...)
}

func (c *cluster) Shards() int { return len(c.shards) }

func (c *cluster) Close() error {
	err := c.each(func(s *shard, op *driver.Op) {
		op.Sync()
		op.Free(s.model, s.fault, s.slots, s.sums)
		if s.number == 0 {
			op.FreePinned(c.staging)
		}
	})
	for _, s := range c.shards {
		err = errors.Join(err, s.Close())
	}
	c.shards = nil // a pass freed later must not use the closed devices
	return err
}
