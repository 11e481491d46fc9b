package main

import (
	"io"
	"os"
	"sync"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"

	"github.com/ckpt/ckpt/checkpoint"
)

// A progressBar appears at the first report, and makes way for any other output.
type progressBar struct {
	mu      sync.Mutex
	display *mpb.Progress
	bar     *mpb.Bar
}

// progress returns nil unless stderr is a terminal.
func (a *app) progress() func(checkpoint.Progress) {
	if !isTerminal(a.stderr) {
		return nil
	}
	return func(p checkpoint.Progress) { a.bar.show(a.stderr, p) }
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

func (b *progressBar) show(terminal io.Writer, p checkpoint.Progress) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.display == nil {
		b.display = mpb.New(mpb.WithOutput(terminal), mpb.WithWidth(40))
		b.bar = b.display.AddBar(0,
			mpb.PrependDecorators(decor.Percentage(decor.WC{W: 5})),
			mpb.AppendDecorators(decor.CountersKibiByte("% .1f of % .1f")))
	}
	b.bar.SetTotal(p.Total, false)
	b.bar.SetCurrent(p.Done)
}

func (b *progressBar) clear() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.display != nil {
		b.bar.Abort(true)
		b.display.Wait()
		b.display = nil
	}
}

// belowBar clears the bar before each write.
type belowBar struct {
	bar *progressBar
	out io.Writer
}

func (w belowBar) Write(p []byte) (int, error) {
	w.bar.clear()
	return w.out.Write(p)
}
