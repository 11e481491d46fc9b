package chunk

import "sync"

// maxRequestBytes is a usual block of HDFS. Longer requests save nothing more.
const maxRequestBytes = 128 << 20

// A request is spans that lie side by side in one stored object, and are read as one stream.
type request []span

func (r request) length() int64 { return r[len(r)-1].offset + r[len(r)-1].length - r[0].offset }

// A queue hands out the spans of one Read as requests. Each request costs round trips, so they are
// long while the operation has much left to read, and shorter towards its end, so that all end together.
type queue struct {
	reader *Reader

	mu    sync.Mutex
	spans []span
}

func (r *Reader) enqueue(spans []span) *queue {
	for _, s := range spans {
		r.queued.Add(s.length)
	}
	return &queue{reader: r, spans: spans}
}

// next returns nil if the queue was empty, and reports whether it is now.
func (q *queue) next() (_ request, isEmpty bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.spans) == 0 {
		return nil, true
	}
	limit := min(q.reader.queued.Load()/parallelRequests, maxRequestBytes)
	if q.reader.shortcut != nil {
		limit = 0 // ranks share a fetch only if they ask for the very same range
	}
	count := 1
	for count < len(q.spans) && q.spans[count-1].isFollowedBy(q.spans[count].object, q.spans[count].offset) && request(q.spans[:count+1]).length() <= limit {
		count++
	}
	taken := request(q.spans[:count])
	q.spans = q.spans[count:]
	q.reader.queued.Add(-taken.length())
	return taken, len(q.spans) == 0
}

// discard gives up what is left, once nobody calls next any more.
func (q *queue) discard() {
	for _, s := range q.spans {
		q.reader.queued.Add(-s.length)
	}
}
