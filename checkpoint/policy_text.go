package checkpoint

import (
	"errors"
	"strings"

	"github.com/ckpt/ckpt/checkpoint/internal/keep"
	"github.com/ckpt/ckpt/internal/age"
)

// Set sets one rule from text, as the command's flags, a server's file and Python all give
// it. The names are last, best, best_by, unscored, every and within. Call Validate after the last.
func (p *Policy) Set(name, text string) (err error) {
	text = strings.TrimSpace(text)
	switch name {
	case "last":
		p.Last, err = keep.ParseCount[int](text)
	case "best":
		p.Best, err = keep.ParseCount[int](text)
	case "best_by":
		p.BestBy, p.Maximize, err = keep.ParseScore(text)
	case "unscored":
		p.Unscored, err = keep.ParseCount[int](text)
	case "every":
		p.Every, err = keep.ParseCount[int64](text)
	case "within":
		p.Within, err = age.Parse(text)
	default:
		err = errors.New("the keep rules are last, best, best_by, unscored, every and within")
	}
	return err
}
