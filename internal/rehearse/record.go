package rehearse

import (
	"fmt"
	"sync"
)

// An item stands for one value of the trainer's.
type item struct {
	Sort sort `json:"sort"`
	// Digest is the value itself if that is short, and else starts with "#".
	Digest string `json:"digest"`
	Type   string `json:"type"`
}

// A sort says how much a difference in an item means.
type sort string

const (
	// What was saved.
	state       sort = "state"
	bookkeeping sort = "bookkeeping" // may differ after a restart, as a loader's inner counts do
	// The trainer's variables.
	object  sort = "object" // a module, an optimizer, a scheduler or the like
	tensor  sort = "tensor"
	counter sort = "counter"
	number  sort = "number"
	loader  sort = "loader"
	// Either. One that is not seeded differs from run to run, and may never be used.
	generator sort = "generator"
)

// A report is one rank's, when it starts to train or has saved.
type report struct {
	Root      string          `json:"root"`
	Rank      int             `json:"rank"`
	WorldSize int             `json:"world_size"`
	Step      int64           `json:"step"`
	IsStart   bool            `json:"is_start"`
	Saved     map[string]item `json:"saved"`
	Variables map[string]item `json:"variables"`
}

// A key names an item. A variable and a path in the state may be spelled alike.
type key struct {
	path       string
	isVariable bool
	rank       int
}

// A moment is the reports of all ranks.
type moment struct {
	step  int64
	items map[key]item
}

// A life is one run of the trainer's command.
type life struct {
	start   moment
	saves   []moment
	failure error
}

// A recorder follows the first root that is saved to.
type recorder struct {
	wanted int
	// full is closed once all ranks have made that many saves.
	full chan struct{}

	mu     sync.Mutex
	root   string
	starts map[string]map[int]report // by root and rank
	saves  [][]report                // by rank
	pids   []int
	done   int
}

func newRecorder(wanted int) *recorder {
	return &recorder{wanted: wanted, full: make(chan struct{}), starts: map[string]map[int]report{}}
}

// add reports whether that rank has made its last save.
func (r *recorder) add(got report, pid int) (isLast bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.root == "" && !got.IsStart {
		r.root, r.saves = got.Root, make([][]report, got.WorldSize)
	}
	if got.IsStart {
		r.addStart(got)
		return false
	}
	if got.Root != r.root || got.Rank < 0 || got.Rank >= len(r.saves) {
		return false
	}
	saves := r.saves[got.Rank]
	if len(saves) == r.wanted {
		return true
	}
	// A loop may save one step twice, at its end and at the epoch's.
	start, isResumed := r.starts[got.Root][got.Rank]
	if len(saves) > 0 && saves[len(saves)-1].Step == got.Step || len(saves) == 0 && isResumed && start.Step == got.Step && got.Step > 0 {
		return false
	}
	r.saves[got.Rank] = append(saves, got)
	if len(saves)+1 < r.wanted {
		return false
	}
	r.pids = append(r.pids, pid)
	if r.done++; r.done == len(r.saves) {
		close(r.full)
	}
	return true
}

func (r *recorder) addStart(got report) {
	if got.Root == r.root && got.Rank < len(r.saves) && len(r.saves[got.Rank]) > 0 {
		return // a rollback, or a second loop
	}
	if r.starts[got.Root] == nil {
		r.starts[got.Root] = map[int]report{}
	}
	r.starts[got.Root][got.Rank] = got
}

func (r *recorder) processes() []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.pids
}

// life leaves out a save that some rank has not reported.
func (r *recorder) life(failure error) life {
	r.mu.Lock()
	defer r.mu.Unlock()
	l := life{failure: failure}
	for _, start := range r.starts[r.root] {
		l.start.add(start)
	}
	for i := 0; len(r.saves) > 0; i++ {
		var m moment
		for _, saves := range r.saves {
			if i >= len(saves) {
				return l
			}
			m.add(saves[i])
		}
		l.saves = append(l.saves, m)
	}
	return l
}

func (m *moment) add(r report) {
	if m.items == nil {
		m.items = map[key]item{}
	}
	m.step = r.Step
	for path, it := range r.Saved {
		m.items[key{path, false, r.Rank}] = it
	}
	for path, it := range r.Variables {
		m.items[key{path, true, r.Rank}] = it
	}
}

func (it item) isShown() bool { return it.Digest != "" && it.Digest[0] != '#' }

func (k key) String() string {
	if k.rank > 0 {
		return fmt.Sprintf("%s (on rank %d)", k.path, k.rank)
	}
	return k.path
}
