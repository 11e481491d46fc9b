package server

import (
	"math"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/prometheus/procfs"
)

// freeMemory returns how many more bytes this process can take, from the machine and within
// its container's limit. Where that is unknown, as on macOS, it is unlimited. Tests replace it.
var freeMemory = func() int64 {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return math.MaxInt64
	}
	free := int64(math.MaxInt64)
	if machine, err := proc.Meminfo(); err == nil && machine.MemAvailableBytes != nil {
		free = int64(*machine.MemAvailableBytes)
	}
	limit, err := memlimit.FromCgroup()
	if err != nil {
		return free
	}
	self, err := proc.Self()
	if err != nil {
		return free
	}
	stat, _ := self.Stat() // zero if it fails
	return min(free, int64(min(limit, math.MaxInt64))-int64(stat.ResidentMemory()))
}
