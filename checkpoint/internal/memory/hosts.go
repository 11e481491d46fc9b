package memory

// hosts says which ranks share a folder. Hosts are numbered in the order of their lowest ranks.
type hosts struct {
	ofRank []int
	ranks  [][]int // by host
}

// numberHosts takes the word of each rank's folder.
func numberHosts(words []string) (ofRank []int) {
	numbers := map[string]int{}
	for _, word := range words {
		if _, isKnown := numbers[word]; !isKnown {
			numbers[word] = len(numbers)
		}
		ofRank = append(ofRank, numbers[word])
	}
	return ofRank
}

func newHosts(ofRank []int) hosts {
	h := hosts{ofRank: ofRank}
	for rank, host := range ofRank {
		if host == len(h.ranks) {
			h.ranks = append(h.ranks, nil)
		}
		h.ranks[host] = append(h.ranks[host], rank)
	}
	return h
}

// pick spreads work evenly over the ranks of a host.
func (h hosts) pick(host, turn int) int { return h.ranks[host][turn%len(h.ranks[host])] }

// holders returns the ranks that take a rank's copies, each on another host. Those hosts are as far apart
// in the order of ranks as can be, since neighbours are the most likely to share a rack. Each host gets as many shares as it gives.
func (h hosts) holders(rank, copies int) (holders []int) {
	count := len(h.ranks)
	copies = min(copies, count-1)
	for i := 1; i <= copies; i++ {
		holders = append(holders, h.pick((h.ofRank[rank]+i*(count/(copies+1)))%count, rank))
	}
	return holders
}

// byHost takes a value from each rank, and returns those of each host's lowest.
func byHost[T any](ofRank []int, values []T) (picked []T) {
	for rank, host := range ofRank {
		if host == len(picked) {
			picked = append(picked, values[rank])
		}
	}
	return picked
}
