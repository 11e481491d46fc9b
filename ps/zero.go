package ps

import "math"

// Zero sets to zero a float setting whose default is another value, as in
// Rule{LearningRate: ps.Zero}. Go cannot tell a plain 0 from a field that was left out.
// Checkpoints record it as 1e-45.
const Zero float32 = math.SmallestNonzeroFloat32

// valueOf returns the number that a setting stands for.
func valueOf(setting float32) float32 {
	if setting == Zero {
		return 0
	}
	return setting
}
