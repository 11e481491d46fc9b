package hdfs

import (
	"cmp"
	"errors"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/ckpt/ckpt/fs/hdfs/internal/wire"
)

const (
	// placementAttempts is how many pipelines are tried for one block.
	placementAttempts = 3
	// shunTime is about how long a NameNode goes on offering a dead DataNode.
	shunTime = 10 * time.Minute
)

var (
	errNotReported = errors.New("the DataNodes have not reported a block to the NameNode")
	errTooFewNodes = errors.New("too few DataNodes answer")
)

// An openFile is a file under construction, as its NameNode sees it.
type openFile struct {
	session     *session
	shunned     *shunnedNodes
	path        string
	id          uint64 // the inode; 0 until known
	replication int
	last        *wire.Block // the last that is finished
}

// startBlock adds a block to the file, on DataNodes that answer.
func (f *openFile) startBlock() (*pipeline, error) {
	var failure error
	for range placementAttempts {
		block, err := f.addBlock()
		if err != nil {
			return nil, cmp.Or(failure, err)
		}
		p, culprit, err := openPipeline(f.session, block)
		if culprit == nil || f.session.interrupted() != nil {
			return p, err
		}
		failure = err
		f.shunned.add(culprit)
		request := &wire.AbandonBlock{Block: block.Block, Path: &f.path, Client: new(f.session.client.Name()), FileId: &f.id}
		if err := f.session.calls.Execute("abandonBlock", request, new(emptypb.Empty)); err != nil {
			return nil, err
		}
	}
	return nil, failure
}

func (f *openFile) addBlock() (*wire.LocatedBlock, error) {
	request := &wire.AddBlock{Path: &f.path, Client: new(f.session.client.Name()), Previous: f.last, Excluded: f.shunned.list(), FileId: &f.id}
	var reply wire.AddBlockReply
	err := f.awaitReports(func() error {
		err := f.session.calls.Execute("addBlock", request, &reply)
		if exceptionClass(err) == "NotReplicatedYetException" {
			return errNotReported
		}
		return err
	})
	// The trouble may have been at our end, so shunning never leaves a lone copy.
	fewest := 1
	if len(request.Excluded) > 0 {
		fewest = min(f.replication, 2)
	}
	if err == nil && len(reply.GetBlock().GetNodes()) < fewest {
		err = errTooFewNodes
	}
	if errors.Is(err, errTooFewNodes) || exceptionClass(err) == "IOException" {
		f.shunned.clear()
	}
	return reply.Block, err
}

// complete closes the file.
func (f *openFile) complete() error {
	request := &wire.Complete{Path: &f.path, Client: new(f.session.client.Name()), Last: f.last, FileId: &f.id}
	return f.awaitReports(func() error {
		var reply wire.CompleteReply
		err := f.session.calls.Execute("complete", request, &reply)
		if err == nil && !reply.GetClosed() {
			return errNotReported
		}
		return err
	})
}

// awaitReports repeats a call while the NameNode has yet to hear of earlier blocks.
func (f *openFile) awaitReports(call func() error) error {
	delays := &backoff.ExponentialBackOff{InitialInterval: time.Millisecond, Multiplier: 2, MaxInterval: time.Second}
	_, err := backoff.Retry(f.session.ctx, func() (struct{}, error) {
		err := call()
		if err != nil && !errors.Is(err, errNotReported) {
			err = backoff.Permanent(err)
		}
		return struct{}{}, err
	}, backoff.WithBackOff(delays), backoff.WithMaxElapsedTime(f.session.pool.settings.timeout))
	return err
}

// shunnedNodes are the DataNodes that lately would not take a block.
type shunnedNodes struct {
	mu    sync.Mutex
	nodes map[string]shunnedNode // by address
}

type shunnedNode struct {
	node  *wire.DataNode
	since time.Time
}

func (s *shunnedNodes) add(node *wire.DataNode) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.nodes == nil {
		s.nodes = map[string]shunnedNode{}
	}
	s.nodes[addressOf(node, false)] = shunnedNode{proto.CloneOf(node), time.Now()}
}

func (s *shunnedNodes) list() (nodes []*wire.DataNode) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, shunned := range s.nodes {
		if time.Since(shunned.since) < shunTime {
			nodes = append(nodes, shunned.node)
		}
	}
	return nodes
}

func (s *shunnedNodes) clear() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.nodes)
}
