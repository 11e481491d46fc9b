package supervise

import (
	"os"
	"regexp"
	"slices"
	"syscall"
	"time"
)

// A route says which processes of a family get a signal. It leads down from the
// child, and ends at each trainer: the first process that handles the signal and
// is neither a wrapper nor a launcher. What a trainer has started is spared,
// because a data loader's workers would die and take the trainer with them.
type route struct {
	tree processTree
	sig  syscall.Signal
	// deadline ends the wait for processes that block every signal.
	deadline time.Time

	// recipients has parents first, so that a shell does not see its command end
	// and start the next.
	recipients []process
	// launchers are passed over. They would repeat the signal to the trainer's
	// whole process group, or die of it.
	launchers    []process
	foundTrainer bool
}

// wrapperName matches the shells, make and "go run". They may handle a signal,
// but count on their commands getting it too.
var wrapperName = regexp.MustCompile(`^-?((a|ba|c|da|fi|k|mk|tc|ya|z)?sh([-.0-9].*)?|g?make|go)$`)

// torchrunVar is set for its workers by torchrun, and by the launchers built on it.
const torchrunVar = "TORCHELASTIC_RUN_ID"

// planRoute routes sig from roots. group is the child's process group.
func planRoute(tree processTree, roots []process, group int, sig syscall.Signal) *route {
	r := &route{tree: tree, sig: sig, deadline: time.Now().Add(time.Second)}
	for _, root := range roots {
		r.visit(root, group, os.Getenv(torchrunVar) != "")
	}
	return r
}

func (r *route) visit(p process, group int, belowTorchrun bool) {
	names, children := p.programNames(), r.tree[p.pid]
	isWrapper := slices.ContainsFunc(names, wrapperName.MatchString)
	isTorchrun := !belowTorchrun && !isWrapper && p.getenv(torchrunVar) == "" && slices.ContainsFunc(children, isTorchrunWorker)
	if isTorchrun || slices.Contains(names, "timeout") && len(children) > 0 {
		r.launchers = append(r.launchers, p)
		for _, child := range children {
			r.visit(child, child.group, belowTorchrun || isTorchrun)
		}
		return
	}

	handles := p.handles(r.sig, r.deadline)
	// A daemon that has left the group must not die of a mere request to save.
	if handles || p.group == group || isStop(r.sig) {
		r.recipients = append(r.recipients, p)
	}
	if handles && !isWrapper {
		r.foundTrainer = true
		return
	}
	for _, child := range children {
		r.visit(child, group, belowTorchrun)
	}
}

func isTorchrunWorker(p process) bool { return p.group == p.pid && p.getenv(torchrunVar) != "" }
